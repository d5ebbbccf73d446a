"""`exited`: a rank left while others needed it. It died, raised, or destroyed its groups."""

from __future__ import annotations

import math
import signal
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.common.failures import FailureCode, is_gpu_error
from rankwatch.diagnosis.checks import containers
from rankwatch.diagnosis.checks.aborts import may_have_lost_a_dying_peer, was_aborted_for_a_peer
from rankwatch.diagnosis.checks.contained import may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.doubt import Doubt, blame, named_in
from rankwatch.diagnosis.checks.ends import ends_of
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Ranks, Side, Verdict
from rankwatch.diagnosis.checks.overrun import check_overrun
from rankwatch.diagnosis.checks.signs import Sign, sign_of_departure
from rankwatch.diagnosis.checks.waits import Certainty, Wait, attendance, members_of, waits_of
from rankwatch.diagnosis.model.agreement import REFUSAL_SECONDS
from rankwatch.diagnosis.model.departures import (
    DYING_SECONDS,
    RELAY_LAG,
    SETTLING_SECONDS,
    TEARDOWN_SECONDS,
    is_nearly_full,
    left_cleanly,
    may_have_outstayed_a_signal,
    was_told_to_stop,
    went_with_its_container,
)
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Departure, Operation, Rank, State

Needs = dict[int, list[list[Operation]]]  # for each rank, the others' parts of each operation


class Leaver(NamedTuple):
    rank: Rank
    departure: Departure
    destroyed: Channel | None = None  # if it left only that group


@dataclass(frozen=True, kw_only=True)
class RanksLeft(Finding):
    leavers: tuple[Leaver, ...]  # those that it names, in the order in which they left
    sign: Sign  # of the first


def check_exited(context: CheckContext) -> Verdict:
    if not context.job.coverage.first_end:  # so these were only stopped
        return None
    leavers = [Leaver(r, r.departure) for r in context.ranks if r.departure]
    if not leavers and not any(track.closed_at for rank in context.ranks for track in rank.tracks):
        return None
    waits = {rank.number: waits_of(context, rank) for rank in context.ranks if context.hears(rank)}
    needs, group_leavers = _needs(context, waits)
    ended_by_a_neighbour = containers.ended_by_a_neighbour(context)
    leavers = [
        leaver
        for leaver in (*leavers, *group_leavers)
        if leaver.rank.number not in ended_by_a_neighbour
        and not _is_victim(context, leaver, waits.get(leaver.rank.number, []))
        and _harmed_the_job(context, leaver, needs)
    ]
    if not leavers:
        return None
    first = min(leavers, key=lambda leaver: leaver.departure.left_at)
    # The others may yet turn out to have been signalled or killed too, or to have disagreed first.
    may_be_a_victim = was_told_to_stop(first.rank) or may_have_lost_a_dying_peer(context, first.rank)
    if context.horizon < first.departure.left_at + (SETTLING_SECONDS if may_be_a_victim else REFUSAL_SECONDS):
        return UNDECIDED
    if was_told_to_stop(first.rank) and context.may_be_cancelled(first.rank.stop_signal_at or 0):
        return UNDECIDED
    at_fault = [leaver for leaver in leavers if _shares_the_fault(context, leaver, first)]
    if not at_fault:
        return None
    finding = _finding(context, sorted(at_fault, key=lambda leaver: leaver.departure.left_at), needs, waits)
    if all(left_cleanly(leaver.rank) for leaver in at_fault):
        return check_overrun(context, finding, first.departure.left_at) or finding
    return finding


def _needs(context: CheckContext, waits: dict[int, list[Wait]]) -> tuple[Needs, list[Leaver]]:
    """What cannot finish without each rank that left, and the ranks that left only one group."""
    points: dict[tuple[Channel, int, bool], list[Operation]] = defaultdict(list)
    for wait in (wait for own in waits.values() for wait in own if wait.certainty is not Certainty.OVERTAKEN):
        operation = wait.operation
        overdue = operation.state is State.FAILED or wait.seconds(context.horizon) >= context.job.stall_after
        points[operation.channel, operation.sequence, overdue].append(operation)
    needs: Needs = defaultdict(list)
    group_leavers = {}
    for (channel, _, overdue), operations in points.items():
        for rank in _missing_members(context, operations[0], overdue):
            track = channel.tracks.get(rank.number)
            if rank.departure is None and track and track.closed_at is not None:
                group_leavers[rank.number] = Leaver(rank, Departure(track.closed_at, destroyed=True), channel)
            if (rank.departure or rank.number in group_leavers) and any(
                operation.rank != rank.number for operation in operations
            ):
                needs[rank.number].append(operations)
    return needs, list(group_leavers.values())


def _missing_members(context: CheckContext, operation: Operation, overdue: bool) -> list[Rank]:
    """The members that have not done their part of the operation."""
    ranks, found = context.job.ranks, attendance(context.job, operation)
    if operation.channel.kind is ChannelKind.ANY_SOURCE:
        hopeless = not found.unheard and all(ranks[number].departure for number in found.missing)
        return [ranks[number] for number in found.missing] if hopeless and overdue else []
    if not overdue:
        return [ranks[number] for number in found.missing] if operation.channel.aligned else []
    unfinished = [n for n, op in found.present.items() if op and op.state in (State.PENDING, State.FAILED)]
    return [ranks[number] for number in (*found.missing, *unfinished)]


def _is_victim(context: CheckContext, leaver: Leaver, waits: list[Wait]) -> bool:
    left_at, error = leaver.departure.left_at, context.first_error
    if leaver.rank.number in context.errors and not leaver.rank.recovered:
        return True
    if was_told_to_stop(leaver.rank) and context.cancelled_at is not None:
        return True
    if context.is_cancelled(left_at - RELAY_LAG) or was_aborted_for_a_peer(context, leaver.rank):
        return True
    # A watchdog, the backend's or the job's own, ends a rank that has waited too long.
    for wait in waits:
        stalled = wait.timed_out or wait.seconds(left_at) >= context.job.stall_after
        if (
            stalled
            and wait.certainty is Certainty.SURE
            and (wait.timed_out or _lacked_someone(context, wait))
        ):
            return True
    if error is None or error.rank.recovered:
        return False
    saw_it_dying = leaver.departure.vanished and error.failure.code is not FailureCode.TIMEOUT
    return left_at > error.at + (DYING_SECONDS if saw_it_dying else 0)


def _lacked_someone(context: CheckContext, wait: Wait) -> bool:
    operation = wait.operation

    def last_came_at() -> float:
        found = attendance(context.job, operation)
        times = (each.started_at for each in found.present.values() if each and operation.channel.aligned)
        return math.inf if found.missing or found.unheard else max(times, default=-math.inf)

    came_at = context.once((_lacked_someone, operation.channel, operation.sequence), last_came_at)
    return came_at == math.inf or came_at > (wait.until or math.inf)


def _harmed_the_job(context: CheckContext, leaver: Leaver, needs: Needs) -> bool:
    departure, number = leaver.departure, leaver.rank.number
    if number in needs:
        return True
    if context.job.is_helper:
        return False
    status, ends = departure.exit_status, ends_of(context)
    if departure.raised or (departure.vanished and status) or went_with_its_container(departure):
        everyone_is_known = len(context.all_ranks) >= context.job.world_size
        return not everyone_is_known or not ends.all_others_finished_before(number, departure.left_at)
    if status == 0 or departure.ended_at is None or (departure.destroyed and not status):
        return False
    # The launcher took its end for a failure, and stopped ranks that were still at work.
    window = departure.ended_at - RELAY_LAG, departure.ended_at + (TEARDOWN_SECONDS if status else 1.0)
    return ends.stopped_another(number, *window)


def _shares_the_fault(context: CheckContext, leaver: Leaver, first: Leaver) -> bool:
    departure = leaver.departure
    if departure.vanished and not _was_outlived(context, leaver) and not _ended_a_container(context, leaver):
        return False  # the whole job was killed, or the launcher killed what was left of it
    if leaver is first:
        return True
    if was_told_to_stop(leaver.rank) != was_told_to_stop(first.rank):
        return False
    if _is_orderly(departure):  # it may have left because of the first, unless that was orderly too
        return _is_orderly(first.departure)
    return departure.left_at - first.departure.left_at <= SETTLING_SECONDS


def _was_outlived(context: CheckContext, leaver: Leaver) -> bool:
    return ends_of(context).was_outlived(leaver.rank.number, leaver.departure.left_at)


def _ended_a_container(context: CheckContext, leaver: Leaver) -> bool:
    """Those who cancel a container send SIGTERM first, so such an end is a fault even of the whole job."""
    return containers.died_with_relays(context)[leaver.departure.container] > 0


def _doubt(context: CheckContext, leaver: Leaver) -> Doubt | None:
    if may_be_a_neighbours_victim(leaver.rank):
        return Doubt.CONTAINED
    if went_with_its_container(leaver.departure) and not _was_outlived(context, leaver):
        return Doubt.WHOLE_JOB
    if may_have_outstayed_a_signal(leaver.rank):
        return Doubt.GRACE_PERIOD
    if containers.may_hide_a_crash(leaver.departure, context):
        return Doubt.NO_EXIT_CODES
    is_unclear = _may_have_been_aborted(context, leaver) or may_have_lost_a_dying_peer(context, leaver.rank)
    return Doubt.UNSEEN_PEERS if is_unclear else None


def _unproven(context: CheckContext, numbers: Ranks) -> Doubt | None:
    job = context.job
    if not job.coverage.unproven_ends.isdisjoint(numbers):
        return Doubt.UNPROVEN_END
    if job.coverage.order:
        return None
    ends = filter(None, (job.ranks[number].departure for number in numbers))
    ways = {(end.exception.type, end.code) if end.exception else end.exit_status for end in ends}
    return Doubt.UNKNOWN_ORDER if len(ways) > 1 else None


def _is_orderly(departure: Departure) -> bool:
    return not departure.vanished and not departure.raised


def _may_have_been_aborted(context: CheckContext, leaver: Leaver) -> bool:
    """Gloo aborts a rank that is sent too much, and the sender may be one that we do not hear."""
    if not leaver.departure.vanished or leaver.departure.exit_status not in (None, -signal.SIGABRT):
        return False
    if leaver.departure.exception and is_gpu_error(leaver.departure.exception.text):
        return False
    for track in leaver.rank.tracks:
        if track.has_unknown_pending:
            return True
        if any(_has_an_unseen_member(context, operation) for operation in track.pending.values()):
            return True
    return False


def _has_an_unseen_member(context: CheckContext, operation: Operation) -> bool:
    def compute() -> bool:
        present = attendance(context.job, operation).present
        unknown = any(each is None or each.signature is None for each in present.values())
        return unknown or not operation.channel.aligned or not context.hears_all(members_of(operation))

    return context.once((_has_an_unseen_member, operation.channel, operation.sequence), compute)


def _finding(
    context: CheckContext, leavers: list[Leaver], needs: Needs, waits: dict[int, list[Wait]]
) -> Finding:
    doubts = {leaver.rank.number: _doubt(context, leaver) for leaver in leavers}
    blamed = blame(doubts, lambda sure: _unproven(context, sure))
    gone = set(named := named_in(blamed))
    first, *others = (leaver for leaver in leavers if leaver.rank.number in gone)
    points = {id(each): each for number in named for each in needs.get(number, ())}
    needed = [op for each in points.values() for op in each if op.rank not in gone]
    focus = min(needed, key=lambda op: op.started_at, default=None)
    needed_by = tuple(sorted({op.rank for op in needed if focus and op.channel is focus.channel}))
    unexplained = went_with_its_container(first.departure) and not is_nearly_full(first.departure)
    sign = sign_of_departure(first.rank, first.departure)
    return RanksLeft(
        kind="exited",
        final=True,
        critical=not unexplained or _was_outlived(context, first),
        points_at=sign.points_at,
        waiting=tuple(sorted(number for number, own in waits.items() if own and number not in gone)),
        focus=focus,
        sides=(Side(named), *([Side(needed_by, focus)] if focus else [])),
        leavers=(first, *others),
        sign=sign,
        **blamed,
    )
