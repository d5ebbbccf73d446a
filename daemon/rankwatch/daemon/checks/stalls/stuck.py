"""`stuck`: all members started an operation, yet it does not finish."""

from __future__ import annotations

from rankwatch.daemon.checks.finding import Finding, Side
from rankwatch.daemon.checks.stalls.stall import Stall
from rankwatch.daemon.checks.stalls.wait_graph import WaitPoint, points_among
from rankwatch.daemon.model.snapshot import ChannelKind, State
from rankwatch.daemon.wording.stalls import left_behind, nobody_finishes

# An operation can go on this long after a link has failed, on what was already sent.
_IN_FLIGHT_SECONDS = 1.0


def find_stuck(stall: Stall) -> Finding | None:
    points = [m for end in stall.ends if len(end) == 1 for m in points_among(end) if _is_stuck(stall, m)]
    points.sort(key=WaitPoint.order)
    if behind := [point for point in points if _finishers(point)]:
        sure = [point for point in behind if not _stopped_in_a_silence(stall, point)]
        return _left_behind(stall, sure or behind, certain=bool(sure))
    everywhere = [point for point in points if not point.attendance.unheard and _lacks_nobody(point)]
    if not everywhere:
        return None
    first = everywhere[0]
    return stall.finding(
        everywhere,
        kind="stuck",
        focus=first.operation,
        sides=(Side(first.waiters, first.operation),),
        **nobody_finishes(first.operation, _are_all_inside(first)),
    )


def _lacks_nobody(point: WaitPoint) -> bool:
    """Members that are not examined are known to be there only if they wait in it."""
    channel = point.operation.channel
    return channel.sample is None or len({*point.waiters, *point.attendance.present}) == len(channel.members)


def _are_all_inside(point: WaitPoint) -> bool:
    return all(operation and operation.reached for operation in point.attendance.present.values())


def _left_behind(stall: Stall, points: list[WaitPoint], certain: bool) -> Finding:
    named = tuple(sorted({number for point in points for number in point.waiters}))
    first = points[0]
    finishers = _finishers(first)
    return stall.finding(
        points,
        kind="stuck",
        culprits=named if certain else (),
        suspects=() if certain else named,
        focus=first.operation,
        sides=(Side(first.waiters, first.operation), Side(finishers, first.attendance.present[finishers[0]])),
        **left_behind(named, first.waiters, first.operation, finishers, certain),
    )


def _is_stuck(stall: Stall, point: WaitPoint) -> bool:
    if point.is_on_the_gpu or point.attendance.missing or point.is_any_source:
        return False
    return stall.judged_at - _last_moved_at(stall, point) >= stall.context.job.stall_after


def _last_moved_at(stall: Stall, point: WaitPoint) -> float:
    """When the last member arrived, finished, or got through what it had queued before."""
    present, ranks = point.attendance.present, stall.context.job.ranks
    times = [max(op.started_at, op.reached_at or 0) for op in present.values() if op]
    if not stall.gave_up:
        times += [ranks[number].active_at[wait.operation.flow] for number, wait in point.waits.items()]
        times += [op.ended_at for op in present.values() if op and op.ended_at]
        # A member whose end is not known may have finished a moment ago, with the waiters, whose
        # reports are only older.
        untimed = [number for number, op in present.items() if op is None or op.state is State.UNOBSERVED]
        flows = {wait.operation.flow for wait in point.waits.values()}
        times += [ranks[number].active_at[flow] for number in untimed for flow in flows]
    return max(times, default=stall.judged_at)


def _stopped_in_a_silence(stall: Stall, point: WaitPoint) -> bool:
    """A link that fails in the middle of a collective lets some members finish and not others."""
    context, present = stall.context, point.attendance.present
    members = [context.job.ranks[number] for number in present]
    lasting = [(r.heard_until, context.now) for r in members if not context.hears(r) and r.departure is None]
    earliest = max(op.started_at for op in present.values() if op)
    latest = _last_moved_at(stall, point) + _IN_FLIGHT_SECONDS
    return any(since <= latest and earliest <= until for since, until in [*context.job.silences, *lasting])


def _finishers(point: WaitPoint) -> tuple[int, ...]:
    """Members whose finishing proves that all the others had done their part."""
    operation = point.operation
    signature, channel = operation.signature, operation.channel
    if channel.kind is not ChannelKind.COLLECTIVE or not channel.aligned or signature is None:
        return ()
    if not signature.needs_everyone:
        return ()
    # Where the operation itself is not known, the member's counter shows it.
    return tuple(
        number
        for number, theirs in sorted(point.attendance.present.items())
        if (
            theirs.state is State.FINISHED
            if theirs
            else channel.tracks[number].finished >= operation.sequence
        )
    )
