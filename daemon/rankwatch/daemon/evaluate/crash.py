"""Says what ended a job that failed, also where that harmed no other rank and so opened no incident."""

from __future__ import annotations

from rankwatch.diagnosis.model.departures import left_cleanly, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import Job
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
    how = how_it_left(first)
    alike = [number for _, number, rank in left if how_it_left(rank) == how]
    return f"{name_ranks(alike)} {how_it_left(first, plural=len(alike) > 1)}"
