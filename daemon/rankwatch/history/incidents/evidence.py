"""Writes a finding, and all that the snapshot knows around it, into an incident."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.context import error_of
from rankwatch.diagnosis.checks.finding import Side, WaitLink
from rankwatch.diagnosis.checks.hardware import HardwareVerdict, join_hardware
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.checks.stalls.wait_graph import MAX_LINKS
from rankwatch.diagnosis.model.calls import BACKGROUND
from rankwatch.diagnosis.model.foreign_ranks import ForeignRank
from rankwatch.diagnosis.model.snapshot import ChannelKind, Job, Operation, Rank
from rankwatch.history.incidents.checkpoints import add_checkpoints
from rankwatch.history.incidents.stacks import merge, odd_ones_out
from rankwatch.present.text import ranges, sentence
from rankwatch.present.wording import phrases
from rankwatch.present.wording.activity import Activity, activity_of, where_they_are
from rankwatch.present.wording.exited import how_it_left
from rankwatch.present.wording.hardware import told
from rankwatch.present.wording.pace import past_its_limit
from rankwatch.proto.libraries import LIBRARY_BLIND_SPOTS
from rankwatch.proto.v1 import process_pb2 as process
from rankwatch.proto.v1 import query_pb2 as query

MAX_SIDES = 16
MAX_RANKS_DESCRIBED = 64
MAX_HOSTS_PER_SIDE = 256
MAX_CONSEQUENCES = 16
RECENT_OPERATIONS = 5

Inspections = Mapping[int, process.Inspection]


def describe(
    incident: query.Incident,
    finding: Finding,
    job: Job,
    inspections: Inspections,
    is_running: bool = True,
    asked: Iterable[int] = (),
) -> None:
    """Replace the incident's verdict and evidence. `asked` are the ranks whose stacks are wanted."""
    policy, stacks = policy_of(finding.kind), None
    if policy.takes_all_stacks:
        stacks = merge(job, inspections, asked)
        finding = dataclasses.replace(finding, suspects=tuple(odd_ones_out(stacks)))
    hardware = join_hardware(finding, job)
    if hardware.suspects:
        waiting = tuple(sorted(set(finding.waiting) - set(hardware.suspects)))
        finding = dataclasses.replace(finding, suspects=hardware.suspects, waiting=waiting)
    incident.kind = finding.kind
    incident.severity = "critical" if finding.critical else "warning"
    incident.culprits[:], incident.suspects[:] = _own(finding.culprits), _own(finding.suspects)
    incident.waiting[:] = _own(finding.waiting)
    hosts = (placement_of(job, number).host for number in incident.culprits or incident.suspects)
    incident.hosts[:] = _distinct(hosts)
    if not incident.HasField("step") and (step := _step(finding, job)):
        incident.step = step
    incident.summary, incident.advice = finding.summary, finding.advice
    if is_running and finding.advice_while_running:
        incident.advice += f" {finding.advice_while_running}"
    incident.points_at = finding.points_at
    incident.evidence.CopyFrom(_evidence(finding, job, inspections))
    incident.lost_seconds = finding.lost_seconds or incident.evidence.waited_seconds
    if policy.is_explained_by_stack and incident.culprits:
        _say_why(incident, finding, [_activity(finding, inspections.get(n)) for n in incident.culprits])
    if stacks and stacks.groups:
        incident.evidence.stacks.CopyFrom(stacks)
        incident.summary = sentence(f"{finding.summary.removesuffix('.')}: {where_they_are(stacks)}")
    if any(isinstance(number, ForeignRank) for number in job.ranks):
        _name_jobs(incident)
    add_checkpoints(incident, finding, job)
    _add_hardware(incident, hardware)


def contrast_rank(finding: Finding) -> int | None:
    """A rank that waits directly for the named ones, where there is such a rank."""
    waiting = set(_own(finding.waiting))
    nearest = (number for side in finding.sides for number in side.ranks if number in waiting)
    return next(nearest, min(waiting, default=None))


def _add_hardware(incident: query.Incident, hardware: HardwareVerdict) -> None:
    """Last, since it outweighs what a stack suggests."""
    for joined in hardware.events:
        event = joined.event
        incident.evidence.hardware.add(
            kind=event.kind.value,
            host=joined.host,
            rank=getattr(joined.rank, "own", joined.rank),
            device=event.device,
            gpu_index=event.gpu_index,
            xid=event.xid,
            detail=event.detail,
            count=event.count,
            ongoing=event.ongoing,
            seconds_before=None if joined.seconds_before is None else round(joined.seconds_before, 1),
            points_at=joined.points_at,
            text=told(joined),
        )
    if hardware.points_at:
        incident.summary = sentence(f"{incident.summary.removesuffix('.')}; {hardware.clause}")
        incident.points_at, incident.advice = hardware.points_at, hardware.advice


def _step(finding: Finding, job: Job) -> int:
    """Ranks that are not held up may have gone further."""
    return (finding.focus.step if finding.focus else 0) or max(
        job.steps, *(r.steps for r in job.ranks.values()), 0
    )


def _own(numbers: Iterable[int]) -> list[int]:
    return [number for number in numbers if type(number) is not ForeignRank]


def _name_jobs(incident: query.Incident) -> None:
    for side in incident.evidence.sides:
        side.job = side.job or incident.job
    for rank in incident.evidence.ranks:
        rank.job = rank.job or incident.job


def placement_of(job: Job, number: int) -> process.Placement:
    if rank := job.ranks.get(number):
        own = number.own if isinstance(number, ForeignRank) else number
        return process.Placement(rank=own, **dataclasses.asdict(rank.placement))
    sibling = next(iter(job.ranks.values()), None) if number in job.expected else None
    if sibling is None:
        return process.Placement(rank=number)
    shared = sibling.placement
    return process.Placement(rank=number, host=shared.host, pod=shared.pod, slurm_job=shared.slurm_job)


def _say_why(incident: query.Incident, finding: Finding, activities: list[Activity | None]) -> None:
    first = activities[0]
    if first is None or any(other is not None and other.words != first.words for other in activities):
        return
    who = "it" if len(activities) == 1 and len(finding.waiting) > 1 else f"rank {finding.culprits[0]}"
    incident.summary = sentence(f"{finding.summary.removesuffix('.')}; {who} {first.words}")
    incident.points_at, incident.advice = first.points_at, first.advice or incident.advice


def _activity(finding: Finding, inspection: process.Inspection | None) -> Activity | None:
    signature = finding.focus and finding.focus.signature
    thread = signature.thread if signature and signature.flow == BACKGROUND else ""
    return activity_of(inspection, thread) if inspection else None


def _evidence(finding: Finding, job: Job, inspections: Inspections) -> query.Evidence:
    roles = dict.fromkeys(finding.culprits, "culprit") | dict.fromkeys(finding.suspects, "suspect")
    roles = {n: role for n, role in roles.items() if n in job.ranks or not isinstance(n, ForeignRank)}
    described = list(roles.items())[:MAX_RANKS_DESCRIBED]
    if (waiter := contrast_rank(finding)) is not None:
        described.append((waiter, "waiting"))
    evidence = query.Evidence(
        waited_seconds=finding.waited_seconds if math.isfinite(finding.waited_seconds) else 0,
        sides=[_side(job, part) for side in finding.sides[:MAX_SIDES] for part in _by_job(side)],
        chain=map(_link, finding.chain[-MAX_LINKS:]),
        ranks=[_rank(finding, job, number, role, inspections.get(number)) for number, role in described],
        partings=[query.Parting(**dataclasses.asdict(parting)) for parting in finding.partings],
        consequences=_consequences(job, set(roles))[:MAX_CONSEQUENCES],
        notes=[*finding.notes, *_gaps(finding, job)],
    )
    if focus := finding.focus:
        evidence.position, evidence.sequence = phrases.position(focus), focus.sequence
        evidence.backend = focus.channel.backend
        if group := focus.channel.group:
            evidence.group, evidence.group_description = group.name, group.description
            evidence.timeout_seconds = group.timeout or 0
    return evidence


def _call(operation: Operation) -> query.Call:
    signature, group = operation.signature, operation.channel.group
    call = query.Call(
        op=phrases.op_name(operation),
        arguments=phrases.arguments(signature),
        group=group.name if group else "",
        sequence=operation.sequence,
        backend_sequence=operation.backend_sequence,
        step=operation.step,
        state=operation.state.value,
    )
    if operation.channel.kind is ChannelKind.PAIR:
        source, destination = operation.channel.members
        call.arguments += f" to={destination}" if call.op == "send" else f" from={source}"
    if signature:
        call.call_site, call.caller = signature.call_site, signature.caller
        call.thread, call.device = signature.thread, signature.device
        call.checkpoint_phase = signature.checkpoint_phase
    return call


def _by_job(side: Side) -> Iterator[Side]:
    """Less the members of a joint group that are not watched."""
    for name, ranks in itertools.groupby(sorted(side.ranks), key=lambda number: getattr(number, "job", None)):
        if name != "":
            yield Side(tuple(ranks), side.operation)


def _side(job: Job, side: Side) -> query.Side:
    known = side.ranks if job.expected else filter(job.ranks.__contains__, side.ranks)
    placements = [placement_of(job, number) for number in known]
    message = query.Side(
        ranks=[getattr(number, "own", number) for number in side.ranks],
        job=getattr(side.ranks[0], "job", ""),
        hosts=_distinct(placement.host for placement in placements),
        devices=_distinct(placement.device for placement in placements),
    )
    if side.operation:
        message.call.CopyFrom(_call(side.operation))
    first = side.operation.track.rank if side.operation else job.ranks.get(side.ranks[0])
    if first:
        message.recent.extend(map(_call, _recent(first, side.operation)))
    return message


def _distinct(names: Iterable[str]) -> list[str]:
    return sorted(set(names) - {""})[:MAX_HOSTS_PER_SIDE]


def _recent(rank: Rank, before: Operation | None) -> list[Operation]:
    until = before.started_at if before else math.inf
    known = (op for track in rank.tracks for op in track.operations() if op.started_at < until)
    return heapq.nlargest(RECENT_OPERATIONS, known, key=lambda operation: operation.started_at)[::-1]


def _link(link: WaitLink) -> query.Link:
    verb = "waits" if len(link.waiters) == 1 else "wait"
    whom = f" for {ranges(link.awaited)}" if link.awaited else ""
    text = f"{ranges(link.waiters)} {verb}{whom} in {phrases.waited_in(link.operation)}"
    return query.Link(
        waiters=_own(link.waiters), awaited=_own(link.awaited), call=_call(link.operation), text=text
    )


def _rank(
    finding: Finding, job: Job, number: int, role: str, inspection: process.Inspection | None
) -> query.RankEvidence:
    evidence = query.RankEvidence(placement=placement_of(job, number), role=role, inspection=inspection)
    evidence.job = getattr(number, "job", "")
    if inspection:
        evidence.placement.pid = evidence.placement.pid or inspection.pid
        if inspection.HasField("handling"):
            evidence.exception.CopyFrom(inspection.handling)
    if activity := _activity(finding, inspection):
        evidence.activity = activity.words
    if rank := job.ranks.get(number):
        evidence.departure = how_it_left(rank)
        if rank.departure and rank.departure.exception:
            evidence.exception.CopyFrom(
                process.RaisedException(**dataclasses.asdict(rank.departure.exception))
            )
        elif rank.failed and (failure := rank.failed.failure):
            evidence.exception.CopyFrom(process.RaisedException(type=failure.code.label, text=failure.text))
        if rank.departure and rank.departure.oom_kills:
            evidence.inspection.oom_kills = rank.departure.oom_kills
    return evidence


def _consequences(job: Job, named: set[int]) -> list[query.Consequence]:
    errors: dict[str, query.Consequence] = {}
    departures = defaultdict(list)
    for number, rank in sorted(job.ranks.items()):
        if number in named or isinstance(number, ForeignRank):
            continue
        if error := error_of(rank):
            code = error.failure.code.label
            errors.setdefault(code, query.Consequence(code=code, text=error.failure.text)).ranks.append(
                number
            )
        elif rank.departure:
            departures[how_it_left(rank)].append(number)
    left = [query.Consequence(ranks=numbers, text=how) for how, numbers in departures.items()]
    return [*errors.values(), *left]


def _gaps(finding: Finding, job: Job) -> Iterator[str]:
    watched = len(_own(rank.number for rank in job.watched_ranks()))
    if job.followers is not None:
        yield (
            f"Of the job's {job.world_size:,} ranks, {watched:,} were examined, chosen by what all wait in."
            " More may be at fault in the same way."
        )
    elif watched < job.world_size and not (finding.focus and finding.focus.channel.group is None):
        yield f"{watched:,} of the job's {job.world_size:,} ranks are watched."
    if finding.kind == "slowdown" and (
        rank := next((r for r in job.watched_ranks() if r.measurement_gaps), None)
    ):
        yield from (sentence(f"on rank {rank.number}, {why}") for why in rank.measurement_gaps)
    yield from _blind_spots(finding, job)
    for rank in filter(None, map(job.ranks.get, finding.named[:MAX_SIDES])):
        expected = rank.expectation
        if expected and expected.ended_at is None and rank.heard_until > expected.limit_at:
            yield past_its_limit(rank.number, expected)


def _blind_spots(finding: Finding, job: Job) -> Iterator[str]:
    """A library's bear only on a hang that has no culprit."""
    is_open = not finding.culprits and finding.kind in ("stuck", "absent")
    ranks_by_reason = defaultdict(list)
    for number in finding.named or (finding.waiting if is_open else ()):
        for why in job.ranks[number].blind_spots if number in job.ranks else ():
            if is_open or why not in LIBRARY_BLIND_SPOTS:
                ranks_by_reason[why].append(number)
    for why, numbers in itertools.islice(ranks_by_reason.items(), MAX_SIDES):
        yield sentence(f"{phrases.subject(numbers, 'is', 'are')} only partly seen: {why}")
