"""A fault that happened during a checkpoint."""

from __future__ import annotations

from rankwatch.diagnosis.checks.checkpoint import calls_of
from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.model.calls import BACKGROUND


def during(phase: str) -> str:
    operation, _, name = phase.partition(":")
    return f"during a checkpoint {operation} (phase {name})"


def advice_on_a_mismatch(finding: Finding, phase: str, otherwise: str) -> str:
    """Where only some sides called from within the checkpoint."""
    calls, operation = calls_of(finding), phase.partition(":")[0]
    within = [call for call in calls if call.checkpoint_phase]
    if not within or len(within) == len(calls):
        return otherwise
    if within[0].flow == BACKGROUND:
        return (
            "A background save and training race on this group, so their order differs between ranks. Give"
            ' the save a group of its own: async_save(..., process_group=dist.new_group(backend="gloo")).'
        )
    if (site := within[0].call_site) and all(site in call.path.own for call in calls):
        return (
            f"All ranks called {operation} at {site}, but not with the same keys. Give every rank's state"
            " dict the same top-level keys."
        )
    all_ranks = (
        f"Every rank of the group must call {operation}, at the same point. To {operation} on one rank, pass"
        " no_dist=True."
    )
    return f"{otherwise} {all_ranks}" if finding.partings else f"{all_ranks} {otherwise}"
