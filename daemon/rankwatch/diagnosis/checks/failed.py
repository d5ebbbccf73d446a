"""`failed`: an operation failed, and nothing earlier explains it."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.common.failures import FailureCode, is_gpu_error
from rankwatch.diagnosis.checks.contained import neighbour_doubts
from rankwatch.diagnosis.checks.context import CheckContext, CommunicationError
from rankwatch.diagnosis.checks.doubt import Blame, Doubt, blame, blame_all, named_in
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Ranks, Side, Verdict
from rankwatch.diagnosis.checks.signs import Sign, sign_of_failure
from rankwatch.diagnosis.checks.waits import Wait, attendance
from rankwatch.diagnosis.model.agreement import REFUSAL_SECONDS
from rankwatch.diagnosis.model.departures import RELAY_LAG, SETTLING_SECONDS, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import Failure


@dataclass(frozen=True, kw_only=True)
class OperationFailed(Finding):
    """Its side has the ranks that reported such a failure."""

    failure: Failure  # the first
    sign: Sign
    suspended_seconds: float  # of the wait that it ended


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
    # A lost peer is usually one that is dying or was signalled, and that news takes a moment.
    if context.horizon < first.at + (SETTLING_SECONDS if code.comes_from_elsewhere else REFUSAL_SECONDS):
        return UNDECIDED
    if code.comes_from_elsewhere and code is not FailureCode.TIMEOUT and _whole_job_ended(context, first):
        return None
    alike = tuple(sorted(number for number, error in context.errors.items() if error.failure.code is code))
    operation, blamed = first.operation, _blame(context, first, alike)
    sign, suspended = sign_of_failure(code, first.failure.text, operation), 0.0
    wait = Wait(operation, operation.started_at, until=first.at) if operation else None
    if code is FailureCode.TIMEOUT and wait and wait.was_mostly_suspended:
        sign, suspended = Sign.TIMEOUT_IN_A_SUSPENSION, first.at - wait.since - wait.seconds(first.at)
    return OperationFailed(
        kind="failed",
        points_at=sign.points_at,
        waiting=tuple(sorted(context.errors.keys() - named_in(blamed))),
        focus=operation,
        sides=(Side(alike, operation),),
        failure=first.failure,
        sign=sign,
        suspended_seconds=suspended,
        **blamed,
    )


def _blame(context: CheckContext, first: CommunicationError, alike: Ranks) -> Blame:
    job, code = context.job, first.failure.code
    if _is_own(first.failure):
        return blame(neighbour_doubts(job, (n for n in alike if _is_own(context.errors[n].failure))))
    if code in (FailureCode.SYSTEM, FailureCode.INVALID_USE, FailureCode.OTHER):
        return Blame(culprits=(), suspects=alike, doubts={})
    if (
        code is FailureCode.PEER_LOST
        and first.operation
        and (unheard := attendance(job, first.operation).unheard)
    ):
        return Blame(culprits=(), suspects=tuple(unheard), doubts={})
    return blame_all(job.coverage.unaccounted, Doubt.UNACCOUNTED)


def _whole_job_ended(context: CheckContext, first: CommunicationError) -> bool:
    """A rank was killed or signalled just then, and `exited` found that the whole job was."""
    return any(
        rank.departure
        and (rank.departure.vanished or was_told_to_stop(rank))
        and rank.number not in context.errors
        and abs(rank.departure.left_at - first.at) <= SETTLING_SECONDS
        and (rank.stop_signal_at is None or rank.stop_signal_at <= first.at + RELAY_LAG)
        for rank in context.ranks
    )
