"""`failed`: an operation failed, and nothing earlier explains it."""

from __future__ import annotations

from rankwatch.common.failures import FailureCode, is_gpu_error
from rankwatch.diagnosis.checks.contained import may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.context import CheckContext, CommunicationError
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Ranks, Side, Verdict
from rankwatch.diagnosis.checks.waits import Wait, attendance
from rankwatch.diagnosis.model.agreement import SETTLE_SECONDS
from rankwatch.diagnosis.model.departures import RELAY_LAG, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import Failure
from rankwatch.present.wording.failed import operation_failed, timed_out_in_a_suspension

# A lost peer is usually one that is dying or was signalled, and that news takes a moment.
_EXPLANATION_SECONDS = 1.0


def check_own_failure(context: CheckContext) -> Verdict:
    first = context.first_error
    return check_failed(context) if first and _is_own(first.failure) else None


def _is_own(failure: Failure) -> bool:
    """It arose on the rank that reports it."""
    if failure.code is FailureCode.INVALID_USE:
        return is_gpu_error(failure.text)
    return failure.code in (FailureCode.DEVICE, FailureCode.OUT_OF_MEMORY)


def check_failed(context: CheckContext) -> Verdict:
    first = context.first_error
    if first is None or context.is_cancelled(first.at + RELAY_LAG):
        return None
    code = first.failure.code
    if context.horizon < first.at + (_EXPLANATION_SECONDS if code.comes_from_elsewhere else SETTLE_SECONDS):
        return UNDECIDED
    if code.comes_from_elsewhere and code is not FailureCode.TIMEOUT and _whole_job_ended(context, first):
        return None
    alike = tuple(sorted(number for number, error in context.errors.items() if error.failure.code is code))
    operation = first.operation
    culprits: Ranks = ()
    suspects: Ranks = ()
    if _is_own(first.failure):
        own = tuple(number for number in alike if _is_own(context.errors[number].failure))
        culprits = tuple(n for n in own if not may_be_a_neighbours_victim(context.job.ranks[n]))
        suspects = () if culprits else own
    elif code in (FailureCode.SYSTEM, FailureCode.INVALID_USE, FailureCode.OTHER):
        suspects = alike
    elif code is FailureCode.PEER_LOST and operation:
        suspects = tuple(attendance(context.job, operation).unheard)
    words = operation_failed(
        operation, first.failure, [context.job.ranks[number] for number in alike], culprits
    )
    wait = Wait(operation, operation.started_at, until=first.at) if operation else None
    if code is FailureCode.TIMEOUT and wait and wait.was_mostly_suspended:
        words = timed_out_in_a_suspension(
            wait.operation, alike, first.at - wait.since - wait.seconds(first.at)
        )
    return Finding(
        kind="failed",
        culprits=culprits,
        suspects=suspects,
        waiting=tuple(sorted(set(context.errors) - {*culprits, *suspects})),
        focus=operation,
        sides=(Side(alike, operation),),
        **words,
    )


def _whole_job_ended(context: CheckContext, first: CommunicationError) -> bool:
    """A rank was killed or signalled just then, and `exited` found that the whole job was."""
    return any(
        rank.departure
        and (rank.departure.vanished or was_told_to_stop(rank))
        and rank.number not in context.errors
        and abs(rank.departure.left_at - first.at) <= _EXPLANATION_SECONDS
        and (rank.stop_signal_at is None or rank.stop_signal_at <= first.at + RELAY_LAG)
        for rank in context.ranks
    )
