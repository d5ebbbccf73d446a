"""Says what ended a job that failed, also where that harmed no other rank and so opened no incident."""

from __future__ import annotations

from rankwatch.diagnosis.model.departures import left_cleanly, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import Job, Rank
from rankwatch.present.text import name_ranks
from rankwatch.present.wording.departures import how_it_left


def crash_of(job: Job) -> str:
    """Such as `rank 1 raised KeyError: 'loss'`. Ranks whose operations failed only suffered from it."""
    left = [
        (rank.departure.left_at, rank.number, rank)
        for rank in job.ranks.values()
        if rank.departure and not (rank.failed or left_cleanly(rank) or was_told_to_stop(rank))
    ]
    if not left:
        return ""
    first = min(left)[2]
    how = _how(first)
    alike = [number for _, number, rank in left if _how(rank) == how]
    return f"{name_ranks(alike)} {_how(first, plural=len(alike) > 1)}"


def _how(rank: Rank, plural: bool = False) -> str:
    """The hooks see nothing after a rank has destroyed its groups, but its relay sees how it ends."""
    how, departure = how_it_left(rank, plural), rank.departure
    if not (departure and departure.destroyed and not departure.exception and departure.exit_status):
        return how
    status = departure.exit_status
    return f"{how} and then {f'exited with code {status}' if status > 0 else f'died of signal {-status}'}"
