"""`idle`: no rank makes progress, and no wait says why."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Side
from rankwatch.diagnosis.model.snapshot import Job, Rank

# By default, and unless the job has come back from pauses nearly as long.
STALL_THRESHOLDS = 6
# In its own thresholds.
CRITICAL_AFTER = 5


@dataclass(frozen=True, kw_only=True)
class Idle(Finding):
    may_wait: bool  # in an operation that is pending, though not seen to hold its rank


def check_idle(context: CheckContext) -> Finding | None:
    job = context.job
    if context.explained or job.is_helper or job.is_superseded:
        return None
    ranks = [rank for rank in context.ranks if rank.departure is None]
    if not ranks or not all(rank.activity.worked_at is not None and context.hears(rank) for rank in ranks):
        return None
    if any(rank.activity.is_expected_to_be_late(context.horizon) for rank in ranks):
        return None
    latest = max(max(rank.activity.busy_until, *rank.active_at) for rank in ranks)
    seconds = max(rank.activity.running_seconds(latest, context.horizon) for rank in ranks)
    threshold = _threshold(job, ranks)
    if seconds < threshold or any(_is_initialising(rank) for rank in ranks):
        return None
    return Idle(
        kind="idle",
        critical=seconds >= CRITICAL_AFTER * threshold,
        waited_seconds=seconds,
        sides=(Side(tuple(sorted(rank.number for rank in ranks))),),
        may_wait=any(track.pending or track.has_unknown_pending for rank in ranks for track in rank.tracks),
    )


def _threshold(job: Job, ranks: list[Rank]) -> float:
    if job.idle_after:
        return job.idle_after
    return max(STALL_THRESHOLDS * job.stall_after, min(rank.activity.unusual_pause_seconds for rank in ranks))


def _is_initialising(rank: Rank) -> bool:
    """That wait has a grace of its own, and then an incident."""
    return any(track.pending and not track.finished for track in rank.tracks if track.channel.group is None)
