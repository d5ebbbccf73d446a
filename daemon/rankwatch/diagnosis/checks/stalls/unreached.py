"""`stuck`: a rank has enqueued the operation that others wait in, and its GPU is still in earlier work."""

from __future__ import annotations

from rankwatch.diagnosis.checks.contained import may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.doubt import Doubt, blame, named_in
from rankwatch.diagnosis.checks.finding import Finding, Side
from rankwatch.diagnosis.checks.patience import place_of_call
from rankwatch.diagnosis.checks.stalls.expected import expected_among
from rankwatch.diagnosis.checks.stalls.stall import Stall, Stalled
from rankwatch.diagnosis.checks.stalls.wait_graph import WaitPoint, points_among
from rankwatch.diagnosis.checks.waits import is_finished_by_a_peer, is_unreached, may_wait_unseen
from rankwatch.diagnosis.model.snapshot import Operation


class NeverReached(Stalled):
    """Its sides are the ranks whose GPUs are behind, and those that wait for them."""


def find_unreached(stall: Stall) -> Finding | None:
    ends = (point for end in stall.ends if len(end) == 1 for point in points_among(end))
    late = {
        point.operation.rank: point for point in ends if point.is_on_the_gpu and _has_lasted(stall, point)
    }
    expected = expected_among(stall, late)
    late = {number: point for number, point in late.items() if number not in expected}
    if not late:
        return None
    blamed = blame({number: _doubt(stall, point.operation) for number, point in late.items()})
    named = named_in(blamed)
    awaiting = min({each for number in named for each in stall.graph.awaiting(number)}, key=WaitPoint.order)
    operation = late[min(set(named).intersection(stall.graph.awaited(awaiting)))].operation
    return stall.finding(
        NeverReached,
        [late[number] for number in named],
        blamed,
        kind="stuck",
        focus=operation,
        sides=(Side(named, operation), Side(awaiting.waiters, awaiting.operation)),
        places=tuple(dict.fromkeys(place_of_call(NeverReached, late[number].operation) for number in named)),
    )


def _has_lasted(stall: Stall, point: WaitPoint) -> bool:
    operation = point.operation
    moved_at = operation.started_at if stall.gave_up else operation.track.rank.active_at[operation.flow]
    return stall.judged_at - max(moved_at, operation.started_at) >= stall.patience


def _doubt(stall: Stall, operation: Operation) -> Doubt | None:
    if may_be_a_neighbours_victim(operation.track.rank, stall.judged_at):
        return Doubt.CONTAINED
    if operation.rank in stall.behind_one_link:
        return Doubt.SHARED_LINK
    if operation.track.rank.has_unseen_kernels:
        return Doubt.IN_A_LIBRARY
    if operation.track.rank.has_unseen_calls:
        return Doubt.PARTLY_SEEN
    return Doubt.EARLIER_OPERATION if _may_wait_earlier(stall, operation) else None


def _may_wait_earlier(stall: Stall, operation: Operation) -> bool:
    """What holds its stream may be another operation, which waits for somebody else."""
    rank = operation.track.rank
    return may_wait_unseen(stall.context, rank) or any(
        other.started_at < operation.queued_at
        and not is_unreached(other)
        and not is_finished_by_a_peer(other)
        for track in rank.tracks
        for other in track.pending.values()
    )
