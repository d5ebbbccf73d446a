"""When a job does not run because all its ranks are stopped or frozen. One such rank alone is a fault."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rankwatch.diagnosis.model.activity import Interval
from rankwatch.diagnosis.model.snapshot import NEVER, Job, Rank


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


def suspensions_of(
    parts: Iterable[tuple[Sequence[Interval], float | None]], skew: float, now: float
) -> list[Interval]:
    """The times in which no part of a job ran. Each comes with its own such times, and with its end.

    Parts stop and go on one after another, so each time reaches from the first to the last, up to `skew`.
    """
    common, last_end, every = [(-math.inf, math.inf)], NEVER, list[Interval]()
    for told, ended_at in parts:
        end = math.inf if ended_at is None else ended_at
        own = [(since, min(until, end)) for since, until in told]
        every += own
        last_end = max(last_end, end)
        overlaps = ((max(a, c), min(b, d)) for a, b in common for c, d in [*own, (end, math.inf)])
        if not (common := _joined((since, until) for since, until in overlaps if since < until)):
            return []
    widened = (_widened(a, min(b, last_end), every, skew, now) for a, b in common if a < last_end)
    return _joined(widened)


def _widened(since: float, until: float, parts: list[Interval], skew: float, now: float) -> Interval:
    own = [(a, b) for a, b in parts if a < until and since < b]
    first = min((a for a, _ in own if since - a < skew), default=since)
    return first, max((b for _, b in own if b == until or min(b, now) - until < skew), default=until)


def _joined(intervals: Iterable[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for since, until in sorted(intervals):
        if joined and since <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(until, joined[-1][1])
        else:
            joined.append((since, until))
    return joined
