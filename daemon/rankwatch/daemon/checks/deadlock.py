"""`deadlock`: the waits form a cycle. The side with fewer ranks waiting in its operation is at fault."""

from __future__ import annotations

from rankwatch.daemon.checks import phrases
from rankwatch.daemon.checks.absent import loose_ranks
from rankwatch.daemon.checks.finding import Finding, Side
from rankwatch.daemon.checks.stall import Stall, has_stalled
from rankwatch.daemon.checks.wait_graph import Meeting, Node, meetings_among
from rankwatch.daemon.snapshot import ChannelKind
from rankwatch.proto.text import count, name_ranks, sentence


def find_deadlock(stall: Stall) -> Finding | None:
    knots = [end for end in stall.ends if len(end) > 1 and _is_locked(stall, end)]
    if not knots:
        return None
    sides_by_knot = [sorted(meetings_among(knot), key=lambda m: (len(m.waits), m.waiters)) for knot in knots]
    at_fault = [sides[0] for sides in sides_by_knot if _has_clear_minority(sides)]
    # Where the smallest sides tie, any of them may be the one out of order.
    tied = [
        m for sides in sides_by_knot for m in sides if len(m.waits) == len(sides[0].waits) or not _sure(sides)
    ]
    named = tuple(sorted({number for meeting in at_fault or tied for number in meeting.waits}))
    sides = next((sides for sides in sides_by_knot if sides[0] in at_fault), sides_by_knot[0])
    first = sides[0]
    second = next((m for m in sides[1:] if set(m.waits) & set(stall.graph.awaited(first))), sides[-1])
    more = f", in a cycle of {count(len(sides), 'operation')}" if len(sides) > 2 else ""
    return stall.finding(
        [meeting for each in sides_by_knot for meeting in each],
        kind="deadlock",
        critical=True,
        points_at="code",
        summary=sentence(f"{_describe(stall, first)}, while {_describe(stall, second)}{more}"),
        advice=_advice(sides, name_ranks(named) if at_fault else ""),
        culprits=named if at_fault else (),
        suspects=() if at_fault else named,
        focus=first.operation,
        sides=tuple(Side(meeting.waiters, meeting.operation) for meeting in sides),
        notes=() if at_fault else ("Nothing tells the sides of the cycle apart.",),
    )


def _is_locked(stall: Stall, knot: set[Node]) -> bool:
    """Every operation in it has been waited in for long, or until the job broke."""
    if any(loose_ranks(stall, knot)):
        return False
    waits = [meeting.waits.values() for meeting in meetings_among(knot)]
    if stall.gave_up:
        return all(any(wait.since < stall.judged_at for wait in each) for each in waits)
    return all(any(has_stalled(stall.moment, wait) for wait in each) for each in waits)


def _sure(sides: list[Meeting]) -> bool:
    return all(meeting.is_exact for meeting in sides)


def _has_clear_minority(sides: list[Meeting]) -> bool:
    most_it_could_have = len(sides[0].waits) + len(sides[0].attendance.unheard)
    return len(sides) > 1 and _sure(sides) and most_it_could_have < len(sides[1].waits)


def _describe(stall: Stall, meeting: Meeting) -> str:
    awaited, where = name_ranks(stall.graph.awaited(meeting)), phrases.waited_in(meeting.operation)
    return f"{phrases.subject(meeting.waiters, 'waits', 'wait')} for {awaited} in {where}"


def _advice(sides: list[Meeting], who: str) -> str:
    if all(meeting.operation.channel.kind is ChannelKind.PAIR for meeting in sides):
        return "Pair each send with a receive in the same order, or post both with batch_isend_irecv."
    site = phrases.call_site(sides[0].operation)
    where = f" Look for what {who or 'one side'} skipped or reordered before {site}." if site else ""
    return f"All ranks must use their groups in the same order.{where}"
