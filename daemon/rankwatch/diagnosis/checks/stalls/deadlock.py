"""`deadlock`: the waits form a cycle. The side with fewer ranks waiting in its operation is at fault."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.doubt import Doubt, blame_all
from rankwatch.diagnosis.checks.finding import Finding, Ranks, Side, WaitLink
from rankwatch.diagnosis.checks.stalls.absent import ranks_that_may_not_wait
from rankwatch.diagnosis.checks.stalls.stall import Stall, Stalled, has_stalled
from rankwatch.diagnosis.checks.stalls.wait_graph import Node, WaitPoint, points_among
from rankwatch.diagnosis.model.classes import ranks_in


@dataclass(frozen=True, kw_only=True)
class Deadlock(Stalled):
    """Its sides are the operations of one cycle."""

    first_links: tuple[WaitLink, ...]  # the smallest side's, and that of a side that it waits for


@dataclass(frozen=True)
class _CycleSide:
    """An operation in a cycle. Its other waiters hold nobody up, so they count only to break a tie."""

    point: WaitPoint
    in_cycle: Ranks

    def size(self, more: int = 0) -> tuple[int, int]:
        return len(self.in_cycle) + more, len(self.point.waiters) + more


def find_deadlock(stall: Stall) -> Finding | None:
    cycles = [_sides_of(end) for end in stall.ends if len(end) > 1 and _is_locked(stall, end)]
    if not cycles:
        return None
    cycles.sort(key=lambda sides: sides[0].point.order())
    decided = [sides for sides in cycles if _has_clear_minority(sides)]
    blamed = [sides[0] for sides in decided] or [side for sides in cycles for side in _doubtful(sides)]
    named = tuple(sorted({number for side in blamed for number in side.in_cycle}))
    points = [side.point for side in (decided or cycles)[0]]
    first = points[0]
    second = next((p for p in points[1:] if set(p.waits) & set(stall.graph.awaited(first))), points[-1])
    return stall.finding(
        Deadlock,
        [side.point for sides in cycles for side in sides],
        blame_all(named, stall.unproven(named) if decided else Doubt.TIE),
        kind="deadlock",
        critical=True,
        points_at="code",
        focus=first.operation,
        sides=tuple(Side(point.waiters, point.operation) for point in points),
        first_links=tuple(WaitLink(p.waiters, stall.graph.awaited(p), p.operation) for p in (first, second)),
    )


def _sides_of(cycle: set[Node]) -> list[_CycleSide]:
    """The smallest first."""
    sides = [
        _CycleSide(m, ranks_in(w.operation for n, w in m.waits.items() if n in cycle))
        for m in points_among(cycle)
    ]
    return sorted(sides, key=lambda side: (side.size(), side.in_cycle, side.point.order()))


def _is_locked(stall: Stall, cycle: set[Node]) -> bool:
    """Every operation in it has been waited in for long, or until the job broke."""
    if any(ranks_that_may_not_wait(stall, cycle)):
        return False
    waits = [point.waits.values() for point in points_among(cycle)]
    if stall.gave_up:
        return all(any(wait.since < stall.judged_at for wait in each) for each in waits)
    return all(any(has_stalled(stall.context, wait) for wait in each) for each in waits)


def _doubtful(sides: list[_CycleSide]) -> list[_CycleSide]:
    """Those that could be the smallest."""
    if not all(side.point.is_exact for side in sides):
        return sides
    most_it_could_have = sides[0].size(len(sides[0].point.attendance.unheard))
    return [side for side in sides if side.size() <= most_it_could_have]


def _has_clear_minority(sides: list[_CycleSide]) -> bool:
    return len(sides) > 1 and len(_doubtful(sides)) == 1
