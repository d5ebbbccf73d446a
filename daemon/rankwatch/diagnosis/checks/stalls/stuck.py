"""`stuck`: all members started an operation, yet it does not finish."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.contained import IN_FLIGHT_SECONDS, may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.doubt import Doubt, blame_all
from rankwatch.diagnosis.checks.finding import Finding, Ranks, Side
from rankwatch.diagnosis.checks.patience import is_setting_up, place_of_call, set_up_limit
from rankwatch.diagnosis.checks.stalls.links import finishers_of, is_alone
from rankwatch.diagnosis.checks.stalls.stall import Stall, Stalled
from rankwatch.diagnosis.checks.stalls.wait_graph import WaitPoint, points_among
from rankwatch.diagnosis.model.snapshot import State


@dataclass(frozen=True, kw_only=True)
class NobodyFinishes(Stalled):
    are_all_gpus_inside: bool


class LeftBehind(Stalled):
    """Its sides are those that wait in its focus, and those that have finished it."""


def find_stuck(stall: Stall) -> Finding | None:
    ends = [point for end in stall.ends if len(end) == 1 for point in points_among(end)]
    points = sorted((point for point in ends if _is_stuck(stall, point)), key=WaitPoint.order)
    if behind := [point for point in points if finishers_of(point)]:
        return _left_behind(stall, behind, _doubt(stall, [point for point in ends if finishers_of(point)]))
    everywhere = [point for point in points if not point.attendance.unheard and _lacks_nobody(point)]
    if not everywhere:
        return None
    first = everywhere[0]
    return stall.finding(
        NobodyFinishes,
        everywhere,
        blame_all(stall.context.job.coverage.unaccounted, Doubt.UNACCOUNTED),
        kind="stuck",
        focus=first.operation,
        sides=(Side(first.waiters, first.operation),),
        places=(place_of_call(NobodyFinishes, first.operation),),
        are_all_gpus_inside=_are_all_inside(first),
    )


def _lacks_nobody(point: WaitPoint) -> bool:
    """Members that are not examined are known to be there only if they wait in it."""
    channel = point.operation.channel
    return channel.sample is None or len({*point.waiters, *point.attendance.present}) == len(channel.members)


def _are_all_inside(point: WaitPoint) -> bool:
    return all(operation and operation.reached for operation in point.attendance.present.values())


def _doubt(stall: Stall, behind: list[WaitPoint]) -> Doubt | None:
    """One for all of them, since one link can serve several groups."""
    if any(_stopped_in_a_silence(stall, point) for point in behind):
        return Doubt.HOST_WENT_SILENT
    if any(len(point.waiters) > 1 for point in behind):
        return Doubt.SEVERAL_BEHIND
    if any(may_be_a_neighbours_victim(point.operation.track.rank, stall.judged_at) for point in behind):
        return Doubt.CONTAINED
    return None if all(map(is_alone, behind)) else Doubt.PERHAPS_SEVERAL_BEHIND


def _left_behind(stall: Stall, points: list[WaitPoint], doubt: Doubt | None) -> Finding:
    named = tuple(sorted({number for point in points for number in point.waiters}))
    first = points[0]
    finishers = finishers_of(first)
    return stall.finding(
        LeftBehind,
        points,
        blame_all(named, doubt or _unproven(stall, named, first)),
        kind="stuck",
        focus=first.operation,
        sides=(Side(first.waiters, first.operation), Side(finishers, first.attendance.present[finishers[0]])),
        places=() if doubt is Doubt.HOST_WENT_SILENT else (place_of_call(LeftBehind, first.operation),),
    )


def _unproven(stall: Stall, named: Ranks, point: WaitPoint) -> Doubt | None:
    coverage = stall.context.job.coverage
    if coverage.excerpted.isdisjoint(named):
        return None
    if not coverage.members:
        return Doubt.UNKNOWN_MEMBERS
    return None if len(named) == 1 and len(point.operation.channel.members) > 2 else Doubt.UNKNOWN_CALLS


def _is_stuck(stall: Stall, point: WaitPoint) -> bool:
    if point.is_on_the_gpu or point.attendance.missing or point.is_any_source:
        return False
    job, operation = stall.context.job, point.operation
    patience = (
        set_up_limit(job, operation) if is_setting_up(operation) and not stall.gave_up else job.stall_after
    )
    return stall.judged_at - _last_moved_at(stall, point) >= patience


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
    latest = _last_moved_at(stall, point) + IN_FLIGHT_SECONDS
    return any(since <= latest and earliest <= until for since, until in [*context.job.silences, *lasting])
