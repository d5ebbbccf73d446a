"""`mismatch` of another sort: two processes of one job claim the same rank."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Side, Verdict
from rankwatch.diagnosis.model.snapshot import Placement


@dataclass(frozen=True, kw_only=True)
class Rivals(Finding):
    claimants: tuple[Placement, ...]  # of the lowest of its suspects


def check_rivals(context: CheckContext) -> Verdict:
    """Nothing says which process was meant to have the rank, so it is a suspect."""
    claimed = sorted((rank for rank in context.ranks if rank.rivals), key=lambda rank: rank.number)
    if not claimed:
        return None
    numbers = tuple(rank.number for rank in claimed)
    calls = (track.operation(1) for rank in claimed for track in rank.tracks if track.channel.group is None)
    focus = next(filter(None, calls), None)
    return Rivals(
        kind="mismatch",
        final=True,
        suspects=numbers,
        focus=focus,
        sides=(Side(numbers, focus),),
        points_at="code",
        claimants=(claimed[0].placement, *claimed[0].rivals),
    )
