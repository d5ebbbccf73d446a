"""When a job does not run because all its ranks are stopped or frozen. One such rank alone is a fault."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rankwatch.daemon.model.snapshot import NEVER, Interval, Job, Rank


def is_suspended(job: Job, now: float) -> bool:
    """Relays report at different moments, so the last may have been silent for only half as long."""
    if not all(_is_halted(rank, now - job.silent_after / 2) for rank in job.ranks.values() if rank.watched):
        return False
    return any(_is_halted(rank, now - job.silent_after) for rank in job.watched_ranks())


def is_resuming(job: Job, now: float) -> bool:
    """The job or its sidecar has only just gone on, and some ranks have not been heard since."""
    silent_since = now - job.silent_after
    return job.listening_since > silent_since and any(is_frozen(r, silent_since) for r in job.watched_ranks())


def _is_halted(rank: Rank, silent_since: float) -> bool:
    return not rank.departure and not rank.failed and (rank.stopped or is_frozen(rank, silent_since))


def is_frozen(rank: Rank, silent_since: float) -> bool:
    """A scheduler stops a rank's relay too, which then keeps its stream and says nothing."""
    return NEVER < rank.heard_until < silent_since and not rank.relay_lost


def in_common(parts: Iterable[tuple[Sequence[Interval], float | None]]) -> list[Interval]:
    """The times in which no part of a job ran. Each comes with its own such times, and with its end."""
    common, last_end = [(-math.inf, math.inf)], NEVER
    for own, ended_at in parts:
        last_end = max(last_end, math.inf if ended_at is None else ended_at)
        if ended_at is not None:
            own = [*((since, min(until, ended_at)) for since, until in own), (ended_at, math.inf)]
        overlaps = ((max(a, c), min(b, d)) for a, b in common for c, d in own)
        if not (common := _joined((since, until) for since, until in overlaps if since < until)):
            break
    return [(since, min(until, last_end)) for since, until in common if since < last_end]


def _joined(intervals: Iterable[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for since, until in sorted(intervals):
        if joined and since <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(until, joined[-1][1])
        else:
            joined.append((since, until))
    return joined
