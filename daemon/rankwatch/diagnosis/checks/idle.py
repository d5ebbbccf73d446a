"""`idle`: no rank makes progress, and no wait says why."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rankwatch.diagnosis.checks import patience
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
    if any(rank.activity.serves for rank in ranks):
        seconds = min(seconds, max(_seconds_in_a_request(context, rank) for rank in ranks))
    if seconds < threshold or any(_is_waited_for(context, rank, seconds) for rank in ranks):
        return None
    # A threshold that the user has chosen stands.
    resting = [] if job.idle_after else [rank for rank in ranks if not rank.is_waiting]
    return Idle(
        kind="idle",
        critical=seconds >= CRITICAL_AFTER * threshold,
        waited_seconds=seconds,
        sides=(Side(tuple(sorted(rank.number for rank in ranks))),),
        places=tuple(dict.fromkeys(patience.places_of(context, rank) for rank in resting)),
        may_wait=any(track.pending or track.has_unknown_pending for rank in ranks for track in rank.tracks),
    )


def _threshold(job: Job, ranks: list[Rank]) -> float:
    if job.idle_after:
        return job.idle_after
    return max(STALL_THRESHOLDS * job.stall_after, min(rank.activity.unusual_pause_seconds for rank in ranks))


def _seconds_in_a_request(context: CheckContext, rank: Rank) -> float:
    """A rank that waits for its source's next call is in none, whatever its stack shows."""
    calls = (track.signature(track.started) for track in rank.tracks if track.finished < track.started)
    if any(call and call.hands_out for call in calls):
        return 0.0
    return math.inf if rank.is_waiting else patience.seconds_in_a_request(context, rank, context.horizon)


def _is_waited_for(context: CheckContext, rank: Rank, seconds: float) -> bool:
    """These have a grace of their own, and then an incident."""
    job, pending = context.job, [op for track in rank.tracks for op in track.pending.values()]
    if patience.is_in_a_checkpoint(context, rank, context.horizon):
        return seconds < patience.work_limit(job)
    return any(
        (op.channel.group is None and not op.track.finished)
        or (patience.is_setting_up(op) and seconds < patience.set_up_limit(job, op) + job.stall_after)
        for op in pending
    )
