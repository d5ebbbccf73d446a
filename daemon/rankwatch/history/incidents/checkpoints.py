"""Says that an incident happened during a checkpoint, and in which phase."""

from __future__ import annotations

from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.model.calls import BACKGROUND
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.proto.v1.query_pb2 import Incident

_OWN_GROUP = (
    "A background save and training race on this group, so their order differs between ranks."
    ' Give the save a group of its own: async_save(..., process_group=dist.new_group(backend="gloo")).'
)
_SAME_KEYS = (
    "All ranks called {0} at {1}, but not with the same keys. Give every rank's state dict the same"
    " top-level keys."
)
_ALL_RANKS = (
    "Every rank of the group must call {0}, at the same point. To {0} on one rank, pass no_dist=True."
)


def add_checkpoints(incident: Incident, finding: Finding, job: Job) -> None:
    phases, ran_on = [], policy_of(finding.kind).corrupts_results
    for each in incident.evidence.ranks:
        rank = job.ranks.get(each.placement.rank)
        for thread, checkpoint in rank.checkpoints.items() if rank else ():
            each.checkpoints.add(
                operation=checkpoint.operation,
                phase=checkpoint.phase,
                thread=thread,
                planner=checkpoint.planner,
                planned_items=checkpoint.planned_items,
                planned_bytes=checkpoint.planned_bytes,
            )
            if each.role != "waiting" and not ran_on:
                phases.append(f"{checkpoint.operation}:{checkpoint.phase}")
        if rank and rank.checkpoint_failure and finding.in_checkpoint_code and not each.HasField("exception"):
            error = rank.checkpoint_failure.exception
            each.exception.type, each.exception.text, each.exception.call_site = (
                error.type,
                error.text,
                error.call_site,
            )
    calls = [
        side.operation.signature for side in finding.sides if side.operation and side.operation.signature
    ]
    within = [call for call in calls if call.checkpoint_phase]
    phases += [call.checkpoint_phase for call in within]
    if not phases or finding.in_checkpoint_code:
        return
    operation, _, phase = phases[0].partition(":")
    incident.evidence.checkpoint_phase = phases[0]
    rest = incident.summary[:1].lower() + incident.summary[1:]
    incident.summary = f"During a checkpoint {operation} (phase {phase}), {rest}"
    if not ran_on or not within or len(within) == len(calls):
        return
    site = within[0].call_site
    if within[0].flow == BACKGROUND:
        incident.advice = _OWN_GROUP
    elif site and all(site in call.path.own for call in calls):
        incident.advice = _SAME_KEYS.format(operation, site)
    elif finding.partings:
        incident.advice += f" {_ALL_RANKS.format(operation)}"
    else:
        incident.advice = f"{_ALL_RANKS.format(operation)} {finding.advice}"
