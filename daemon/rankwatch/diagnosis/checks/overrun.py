"""`exited` the other way round: most ranks finished cleanly, and the few that went on are at fault."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.doubt import Doubt, blame_all
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Side, Verdict
from rankwatch.diagnosis.checks.waits import members_of
from rankwatch.diagnosis.model.departures import SETTLING_SECONDS, left_cleanly

# Ranks that finish together communicate for the last time within this time of the first to leave.
_LAST_OPERATION_SECONDS = 1.0


class Overrun(Finding):
    """Its sides are those that went on, and those that finished."""


def check_overrun(context: CheckContext, left_early: Finding, first_left_at: float) -> Verdict:
    """None where those that left are the fewer, as `left_early` has it."""
    focus = left_early.focus
    if focus is None:
        return None
    stayers = {*left_early.waiting, *context.errors}
    members = members_of(focus)
    finished, undecided = _count(context, members, stayers, first_left_at)
    electorate = len(members)
    if 2 * len(finished) == electorate < context.job.world_size:  # the rest of the job breaks the tie
        electorate = context.job.world_size
        finished, undecided = _count(context, range(electorate), stayers, first_left_at)
    if 2 * (len(finished) + undecided) < electorate:
        return None
    decided = 2 * len(finished) > electorate
    if not decided and undecided and context.horizon < first_left_at + SETTLING_SECONDS:
        return UNDECIDED
    going_on = left_early.sides[-1].ranks
    return Overrun(
        kind="exited",
        final=True,
        critical=left_early.critical,
        points_at="code",
        focus=focus,
        waiting=tuple(number for number in left_early.waiting if number not in going_on),
        sides=(Side(going_on, focus), Side(tuple(finished))),
        **blame_all(going_on, None) if decided else blame_all(going_on + left_early.named, Doubt.TIE),
    )


def _count(
    context: CheckContext, numbers: Iterable[int], stayers: set[int], first_left_at: float
) -> tuple[list[int], int]:
    """Those that finished with the first, and how many more may yet."""
    finished, undecided = [], 0
    for number in numbers:
        rank = context.job.watched(number)
        if rank and (number in stayers or max(rank.active_at) > first_left_at + _LAST_OPERATION_SECONDS):
            continue
        if rank and left_cleanly(rank):
            finished.append(number)
        elif rank is None or (rank.departure is None and rank.stop_signal_at is None):
            undecided += 1
    return sorted(finished), undecided
