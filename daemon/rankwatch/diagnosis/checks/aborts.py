"""Ranks that NCCL's watchdog may have aborted for a peer's death, sooner than the hooks could see an error.

A process that has a GPU to release closes its connections long before it is gone. So deaths are put in order
by the hooks' last heartbeat, which ends at once.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Iterator

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.waits import attendance, members_of
from rankwatch.diagnosis.model.departures import DYING_SECONDS, RELAY_LAG, left_cleanly, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import Operation, Rank


def was_aborted_for_a_peer(context: CheckContext, rank: Rank) -> bool:
    """It died with no cause of its own, inside an operation with a member that had gone before it."""
    if rank.departure is None or not _may_be_an_abort(rank):
        return False
    is_sure = rank.departure.exit_status is not None

    def gone_at(member: Rank, operation: Operation) -> float:
        if member.departure is None or (member.number in context.errors and not is_sure):
            return math.inf
        if left_cleanly(member) and member.number not in _missing(context, operation):
            return math.inf
        # Of two that went together, it is the one with a cause of its own that went first.
        has_a_cause = not (
            _may_be_an_abort(member) or was_told_to_stop(member) or member.number in context.errors
        )
        return _stopped_at(member) - (RELAY_LAG if has_a_cause and is_sure else 0)

    return any(
        _earliest(context, each, gone_at, is_sure) < _stopped_at(rank) for each in _last_operations(rank)
    )


def may_have_lost_a_dying_peer(context: CheckContext, rank: Rank) -> bool:
    """It was aborted inside an operation with a member that has shown no sign of life since."""
    departure = rank.departure
    if departure is None or departure.exit_status is None or not _may_be_an_abort(rank):
        return False

    def alive_at(member: Rank, _: Operation) -> float:
        return math.inf if member.departure else member.polled_at

    return any(
        _earliest(context, each, alive_at, None) < departure.left_at for each in _last_operations(rank)
    )


def _may_be_an_abort(rank: Rank) -> bool:
    departure = rank.departure
    if departure is None or not departure.vanished or departure.exception or was_told_to_stop(rank):
        return False
    return departure.exit_status in (None, -signal.SIGABRT)


def _stopped_at(rank: Rank) -> float:
    left_at = rank.departure.left_at if rank.departure else math.inf
    if was_told_to_stop(rank) or left_at - rank.polled_at > DYING_SECONDS:  # then it held the GIL
        return left_at
    return min(left_at, rank.polled_at + RELAY_LAG)


def _last_operations(rank: Rank) -> Iterator[Operation]:
    tracks = (track for track in rank.tracks if track.channel.is_nccl and track.pending)
    return (track.pending[max(track.pending)] for track in tracks)


def _missing(context: CheckContext, operation: Operation) -> set[int]:
    key = _missing, operation.channel, operation.sequence
    return context.once(key, lambda: set(attendance(context.job, operation).missing))


def _earliest(
    context: CheckContext, operation: Operation, time_of: Callable[[Rank, Operation], float], variant: object
) -> float:
    """Among its members. It is worked out once for each `variant` of `time_of`."""

    def compute() -> float:
        members = filter(None, map(context.job.watched, members_of(operation)))
        return min((time_of(member, operation) for member in members), default=math.inf)

    return context.once((_earliest, variant, operation.channel, operation.sequence), compute)
