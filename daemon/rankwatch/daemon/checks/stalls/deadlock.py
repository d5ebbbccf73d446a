"""`deadlock`: the waits form a cycle. The side with fewer ranks waiting in its operation is at fault."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.daemon.checks.finding import Finding, Ranks, Side
from rankwatch.daemon.checks.stalls.absent import loose_ranks
from rankwatch.daemon.checks.stalls.stall import Stall, has_stalled
from rankwatch.daemon.checks.stalls.wait_graph import Node, WaitPoint, points_among
from rankwatch.daemon.model.snapshot import ChannelKind
from rankwatch.daemon.wording import phrases
from rankwatch.proto.text import count, name_ranks, sentence


@dataclass(frozen=True)
class _CycleSide:
    """An operation in a cycle. Its other waiters hold nobody up, so they count only to break a tie."""

    point: WaitPoint
    in_cycle: Ranks

    def size(self, more: int = 0) -> tuple[int, int]:
        return len(self.in_cycle) + more, len(self.point.waits) + more


def find_deadlock(stall: Stall) -> Finding | None:
    cycles = [_sides_of(end) for end in stall.ends if len(end) > 1 and _is_locked(stall, end)]
    if not cycles:
        return None
    cycles.sort(key=lambda sides_of_cycle: sides_of_cycle[0].point.order())
    decided = [sides_of_cycle for sides_of_cycle in cycles if _has_clear_minority(sides_of_cycle)]
    blamed = [sides_of_cycle[0] for sides_of_cycle in decided] or [
        side for sides_of_cycle in cycles for side in _doubtful(sides_of_cycle)
    ]
    named = tuple(sorted({number for side in blamed for number in side.in_cycle}))
    sides = [side.point for side in (decided or cycles)[0]]
    first = sides[0]
    second = next((m for m in sides[1:] if set(m.waits) & set(stall.graph.awaited(first))), sides[-1])
    more = f", in a cycle of {count(len(sides), 'operation')}" if len(sides) > 2 else ""
    return stall.finding(
        [side.point for sides_of_cycle in cycles for side in sides_of_cycle],
        kind="deadlock",
        critical=True,
        points_at="code",
        summary=sentence(f"{_describe(stall, first)}, while {_describe(stall, second)}{more}"),
        advice=_advice(sides, name_ranks(named) if decided else ""),
        culprits=named if decided else (),
        suspects=() if decided else named,
        focus=first.operation,
        sides=tuple(Side(point.waiters, point.operation) for point in sides),
        notes=() if decided else ("Nothing tells the sides of the cycle apart.",),
    )


def _sides_of(cycle: set[Node]) -> list[_CycleSide]:
    """The smallest first."""
    sides_of_cycle = [_CycleSide(m, tuple(n for n in m.waiters if n in cycle)) for m in points_among(cycle)]
    return sorted(sides_of_cycle, key=lambda side: (side.size(), side.in_cycle, side.point.order()))


def _is_locked(stall: Stall, cycle: set[Node]) -> bool:
    """Every operation in it has been waited in for long, or until the job broke."""
    if any(loose_ranks(stall, cycle)):
        return False
    waits = [point.waits.values() for point in points_among(cycle)]
    if stall.gave_up:
        return all(any(wait.since < stall.judged_at for wait in each) for each in waits)
    return all(any(has_stalled(stall.context, wait) for wait in each) for each in waits)


def _doubtful(sides_of_cycle: list[_CycleSide]) -> list[_CycleSide]:
    """Those that could be the smallest."""
    if not all(side.point.is_exact for side in sides_of_cycle):
        return sides_of_cycle
    most_it_could_have = sides_of_cycle[0].size(len(sides_of_cycle[0].point.attendance.unheard))
    return [side for side in sides_of_cycle if side.size() <= most_it_could_have]


def _has_clear_minority(sides_of_cycle: list[_CycleSide]) -> bool:
    return len(sides_of_cycle) > 1 and len(_doubtful(sides_of_cycle)) == 1


def _describe(stall: Stall, point: WaitPoint) -> str:
    awaited, where = name_ranks(stall.graph.awaited(point)), phrases.waited_in(point.operation)
    return f"{phrases.subject(point.waiters, 'waits', 'wait')} for {awaited} in {where}"


def _advice(sides: list[WaitPoint], who: str) -> str:
    if all(point.operation.channel.kind is ChannelKind.PAIR for point in sides):
        return "Pair each send with a receive in the same order, or post both with batch_isend_irecv."
    site = phrases.call_site(sides[0].operation)
    where = f" Look for what {who or 'one side'} skipped or reordered before {site}." if site else ""
    why = "".join(dict.fromkeys(phrases.why_all_must_come(point.operation) for point in sides))
    return f"All ranks must use their groups in the same order.{why}{where}"
