"""`mismatch` of another sort: two processes of one job claim the same rank."""

from __future__ import annotations

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Side, Verdict
from rankwatch.present.wording.mismatch import claimed_twice


def check_rivals(context: CheckContext) -> Verdict:
    """Nothing says which process was meant to have the rank, so it is a suspect."""
    claimed = sorted((rank for rank in context.ranks if rank.rivals), key=lambda rank: rank.number)
    if not claimed:
        return None
    numbers = tuple(rank.number for rank in claimed)
    calls = (track.operation(1) for rank in claimed for track in rank.tracks if track.channel.group is None)
    focus = next(filter(None, calls), None)
    return Finding(
        kind="mismatch",
        final=True,
        suspects=numbers,
        focus=focus,
        sides=(Side(numbers, focus),),
        **claimed_twice(claimed, focus),
    )
