"""`deadlock`: the waits form a cycle. The side with fewer ranks waiting in its operation is at fault."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.daemon.checks import phrases
from rankwatch.daemon.checks.absent import loose_ranks
from rankwatch.daemon.checks.finding import Finding, Ranks, Side
from rankwatch.daemon.checks.stall import Stall, has_stalled
from rankwatch.daemon.checks.wait_graph import Meeting, Node, meetings_among
from rankwatch.daemon.snapshot import ChannelKind
from rankwatch.proto.text import count, name_ranks, sentence


@dataclass(frozen=True)
class _Camp:
    """An operation in a cycle. Its other waiters hold nobody up, so they count only to break a tie."""

    meeting: Meeting
    in_cycle: Ranks

    def size(self, more: int = 0) -> tuple[int, int]:
        return len(self.in_cycle) + more, len(self.meeting.waits) + more


def find_deadlock(stall: Stall) -> Finding | None:
    knots = [_camps(end) for end in stall.ends if len(end) > 1 and _is_locked(stall, end)]
    if not knots:
        return None
    knots.sort(key=lambda camps: camps[0].meeting.order())
    decided = [camps for camps in knots if _has_clear_minority(camps)]
    blamed = [camps[0] for camps in decided] or [camp for camps in knots for camp in _doubtful(camps)]
    named = tuple(sorted({number for camp in blamed for number in camp.in_cycle}))
    sides = [camp.meeting for camp in (decided or knots)[0]]
    first = sides[0]
    second = next((m for m in sides[1:] if set(m.waits) & set(stall.graph.awaited(first))), sides[-1])
    more = f", in a cycle of {count(len(sides), 'operation')}" if len(sides) > 2 else ""
    return stall.finding(
        [camp.meeting for camps in knots for camp in camps],
        kind="deadlock",
        critical=True,
        points_at="code",
        summary=sentence(f"{_describe(stall, first)}, while {_describe(stall, second)}{more}"),
        advice=_advice(sides, name_ranks(named) if decided else ""),
        culprits=named if decided else (),
        suspects=() if decided else named,
        focus=first.operation,
        sides=tuple(Side(meeting.waiters, meeting.operation) for meeting in sides),
        notes=() if decided else ("Nothing tells the sides of the cycle apart.",),
    )


def _camps(knot: set[Node]) -> list[_Camp]:
    """The smallest first."""
    camps = [_Camp(m, tuple(n for n in m.waiters if n in knot)) for m in meetings_among(knot)]
    return sorted(camps, key=lambda camp: (camp.size(), camp.in_cycle, camp.meeting.order()))


def _is_locked(stall: Stall, knot: set[Node]) -> bool:
    """Every operation in it has been waited in for long, or until the job broke."""
    if any(loose_ranks(stall, knot)):
        return False
    waits = [meeting.waits.values() for meeting in meetings_among(knot)]
    if stall.gave_up:
        return all(any(wait.since < stall.judged_at for wait in each) for each in waits)
    return all(any(has_stalled(stall.moment, wait) for wait in each) for each in waits)


def _doubtful(camps: list[_Camp]) -> list[_Camp]:
    """Those that could be the smallest."""
    if not all(camp.meeting.is_exact for camp in camps):
        return camps
    most_it_could_have = camps[0].size(len(camps[0].meeting.attendance.unheard))
    return [camp for camp in camps if camp.size() <= most_it_could_have]


def _has_clear_minority(camps: list[_Camp]) -> bool:
    return len(camps) > 1 and len(_doubtful(camps)) == 1


def _describe(stall: Stall, meeting: Meeting) -> str:
    awaited, where = name_ranks(stall.graph.awaited(meeting)), phrases.waited_in(meeting.operation)
    return f"{phrases.subject(meeting.waiters, 'waits', 'wait')} for {awaited} in {where}"


def _advice(sides: list[Meeting], who: str) -> str:
    if all(meeting.operation.channel.kind is ChannelKind.PAIR for meeting in sides):
        return "Pair each send with a receive in the same order, or post both with batch_isend_irecv."
    site = phrases.call_site(sides[0].operation)
    where = f" Look for what {who or 'one side'} skipped or reordered before {site}." if site else ""
    why = "".join(dict.fromkeys(phrases.why_all_must_come(meeting.operation) for meeting in sides))
    return f"All ranks must use their groups in the same order.{why}{where}"
