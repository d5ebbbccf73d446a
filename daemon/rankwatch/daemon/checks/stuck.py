"""`stuck`: all members started an operation, yet it does not finish."""

from __future__ import annotations

from rankwatch.daemon.checks import phrases
from rankwatch.daemon.checks.finding import Finding, Side
from rankwatch.daemon.checks.stall import Stall
from rankwatch.daemon.checks.wait_graph import Meeting, meetings_among
from rankwatch.daemon.snapshot import ChannelKind, State
from rankwatch.proto.text import name_ranks, sentence


def find_stuck(stall: Stall) -> Finding | None:
    meetings = [m for end in stall.ends if len(end) == 1 for m in meetings_among(end) if _is_stuck(stall, m)]
    if behind := [meeting for meeting in meetings if _finishers(meeting)]:
        culprits = tuple(sorted({number for meeting in behind for number in meeting.waits}))
        first = behind[0]
        others = set(culprits).difference(first.waiters)
        elsewhere = f"; {phrases.subject(others, 'is', 'are')} stuck elsewhere" if others else ""
        return stall.finding(
            behind,
            kind="stuck",
            points_at="hardware",
            summary=sentence(
                f"{phrases.subject(first.waiters, 'has', 'have')} not finished the"
                f" {phrases.waited_in(first.operation)} that {name_ranks(_finishers(first))} finished"
                f"{elsewhere}"
            ),
            advice=f"Check the device and links of {name_ranks(culprits)}: dmesg for Xid errors, dcgmi diag.",
            culprits=culprits,
            focus=first.operation,
            sides=(
                Side(first.waiters, first.operation),
                Side(_finishers(first), first.attendance.present[_finishers(first)[0]]),
            ),
        )
    everywhere = [meeting for meeting in meetings if not meeting.attendance.unheard]
    if not everywhere:
        return None
    first = everywhere[0]
    return stall.finding(
        everywhere,
        kind="stuck",
        points_at="hardware",
        summary=f"All members have started the {phrases.waited_in(first.operation)}, yet it does not finish.",
        advice="Check the network between these ranks. If the operation is only slow, this closes by itself.",
        focus=first.operation,
        sides=(Side(first.waiters, first.operation),),
    )


def _is_stuck(stall: Stall, meeting: Meeting) -> bool:
    if meeting.attendance.missing or meeting.is_any_source:
        return False
    # The clock starts when the last member arrived, or got through what it had queued before.
    arrivals = [op.started_at for op in meeting.attendance.present.values() if op]
    if not stall.gave_up:
        ranks = stall.moment.job.ranks
        arrivals += [ranks[number].active_at[wait.operation.flow] for number, wait in meeting.waits.items()]
        arrivals += [op.ended_at for op in meeting.attendance.present.values() if op and op.ended_at]
    return stall.judged_at - max(arrivals, default=stall.judged_at) >= stall.moment.job.stall_after


def _finishers(meeting: Meeting) -> tuple[int, ...]:
    """Members whose finishing proves that all the others had done their part."""
    operation = meeting.operation
    signature, channel = operation.signature, operation.channel
    if channel.kind is not ChannelKind.COLLECTIVE or not channel.aligned or signature is None:
        return ()
    if not signature.needs_everyone:
        return ()
    return tuple(
        n for n, op in sorted(meeting.attendance.present.items()) if op and op.state is State.FINISHED
    )
