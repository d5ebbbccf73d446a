"""How long a wait may last that is for work, requests or a set-up, or has ended by itself before."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Places
from rankwatch.diagnosis.checks.waits import timeout_of
from rankwatch.diagnosis.model.errands import place_key
from rankwatch.diagnosis.model.snapshot import NEVER, Job, Operation, Rank

# In stall thresholds.
WORK_PATIENCE = 30
# A wait that has ended by itself is normal until it lasts this many times as long.
LEARNT_FACTOR = 3
# torch's default for NCCL, the shorter of its two.
ASSUMED_TIMEOUT = 600.0

# NCCL searches the topology and connects its members in a group's first operation, which takes seconds on
# one host, and grows about as the root of the job's size.
_SET_UP_PATIENCE, _RANKS_OF_ONE_HOST = 3, 8
# A relay's latest sign of work can be this old.
_WORK_SEEN_SECONDS = 1.5


def work_limit(job: Job, operation: Operation | None = None) -> float:
    """The longest that work is waited for."""
    return min(WORK_PATIENCE * job.stall_after, ((operation and timeout_of(operation)) or math.inf) / 2)


def is_at_work(context: CheckContext, rank: Rank, at: float) -> bool:
    """At something other than communicating, as of that time."""
    activity, lull = rank.activity, rank.activity.lull
    if rank.stopped or rank.departure or not context.hears(rank):
        return False
    if is_in_a_checkpoint(context, rank, at):
        return True
    # Outside a lull, what a relay calls work may be only calls.
    if lull is None and _is_recent(context, rank, max(rank.active_at), at):
        return False
    worked_at = activity.worked_at or NEVER
    return worked_at > (lull.since if lull else NEVER) and _is_recent(context, rank, worked_at, at)


def is_in_a_checkpoint(context: CheckContext, rank: Rank, at: float) -> bool:
    return not rank.stopped and _is_recent(context, rank, rank.activity.checkpointed_at, at)


def is_behind_a_worker(context: CheckContext, rank: Rank, at: float) -> bool:
    """Ranks that fill one cache take turns at its lock."""

    def any_works() -> bool:
        others = (each for each in context.all_ranks if not _is_at_a_file_lock(each))
        return any(_is_recent(context, each, each.activity.worked_at or NEVER, at) for each in others)

    return _is_at_a_file_lock(rank) and not rank.stopped and context.once((is_behind_a_worker, at), any_works)


def seconds_in_a_request(context: CheckContext, rank: Rank, at: float) -> float:
    """For a server's rank that makes no call. 0 while it may be waiting for a client."""
    lull = rank.activity.lull
    if rank.stopped or not context.hears(rank):
        return math.inf
    return max(at - max(lull.awaited_requests_until, lull.since), 0.0) if lull else 0.0


def is_setting_up(operation: Operation) -> bool:
    channel = operation.channel
    return channel.is_setup or (channel.is_nccl and operation.sequence == 1 and not channel.finished)


def set_up_limit(job: Job, operation: Operation) -> float:
    patience = _SET_UP_PATIENCE * math.sqrt(max(job.world_size / _RANKS_OF_ONE_HOST, 1))
    return max(min(patience * job.stall_after, work_limit(job, operation)), job.stall_after)


def places_of(context: CheckContext, rank: Rank, works: bool = False) -> Places:
    """Where a rank is late. Empty if that is nothing to get used to."""
    lull = rank.activity.lull
    if rank.stopped or not context.hears(rank):
        return ()
    if seen := lull and (lull.work_places or lull.rest_places if works else lull.rest_places):
        return tuple(place_key(each, works) for each in seen)
    # With no stacks, its last call is all that tells where it is.
    latest = filter(None, (track.operation(track.started) for track in rank.tracks))
    last = max(latest, key=lambda operation: operation.started_at, default=None)
    return (place_key(int(rank.number), last and last.signature and last.signature.path, works),)


def place_of_call(sort: type[Finding], operation: Operation) -> Places:
    """For a wait that no late host explains."""
    signature = operation.signature
    return (place_key(sort.__name__, signature and (signature.op, signature.path)),)


def learnt_limit(seconds: float, operation: Operation | None) -> float:
    """Never so long that the job's own timeout comes first."""
    timeout = (timeout_of(operation) or ASSUMED_TIMEOUT) if operation else math.inf
    return min(LEARNT_FACTOR * seconds, (seconds + timeout) / 2)


def is_learnt(job: Job, places: Sequence[Places], seconds: float, operation: Operation | None) -> bool:
    """`places` has those of each late rank."""
    known = (max((job.learnt_waits.get(place, 0.0) for place in own), default=0.0) for own in places)
    earlier = min(known, default=0.0)
    return earlier > 0 and seconds < learnt_limit(earlier, operation)


def _is_recent(context: CheckContext, rank: Rank, then: float, at: float) -> bool:
    window = max(context.job.stall_after, _WORK_SEEN_SECONDS)
    return then > NEVER and rank.activity.running_seconds(then, at) < window


def _is_at_a_file_lock(rank: Rank) -> bool:
    return bool(rank.activity.lull and rank.activity.lull.is_at_a_file_lock)
