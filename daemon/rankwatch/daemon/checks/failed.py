"""`failed`: an operation failed, and nothing earlier explains it."""

from __future__ import annotations

from rankwatch.daemon.checks.context import (
    RELAY_LAG,
    SETTLE_SECONDS,
    CheckContext,
    CommunicationError,
    was_told_to_stop,
)
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Ranks, Side, Verdict
from rankwatch.daemon.checks.waits import attendance
from rankwatch.daemon.model.snapshot import Failure
from rankwatch.daemon.wording import gpu_errors, phrases
from rankwatch.proto.failures import FailureCode, is_gpu_error
from rankwatch.proto.text import name_ranks, sentence

# A lost peer is usually one that is dying or was signalled, and that news takes a moment.
_EXPLANATION_SECONDS = 1.0

_WHAT_TO_DO = {
    FailureCode.OUT_OF_MEMORY: ("code", "Leave more GPU memory free. NCCL allocates outside torch's cache."),
    FailureCode.NETWORK: ("hardware", "Check the links and switches between the hosts of this group."),
    FailureCode.SYSTEM: (
        "neither",
        "Check /dev/shm, file limits and the network interface. NCCL_DEBUG=WARN says more.",
    ),
    FailureCode.INVALID_USE: (
        "code",
        "Check that all members pass the same arguments, and that each has its own GPU.",
    ),
    FailureCode.COMMUNICATION: ("neither", "Read NCCL's own message in the log of these ranks."),
    FailureCode.TIMEOUT: (
        "neither",
        "No rank was seen missing. Check the network, and whether the timeout is too short.",
    ),
    FailureCode.PEER_LOST: (
        "neither",
        "No watched rank left first. Check the other hosts of the job, and the network.",
    ),
    FailureCode.STORE: (
        "neither",
        "Check that the host of the store, usually that of rank 0, is up and reachable.",
    ),
}
_OTHERWISE = "neither", "Read the error in the log of the first rank that reported it."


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
        culprits = tuple(number for number in alike if _is_own(context.errors[number].failure))
    elif code in (FailureCode.SYSTEM, FailureCode.INVALID_USE, FailureCode.OTHER):
        suspects = alike
    elif code is FailureCode.PEER_LOST and operation:
        suspects = tuple(attendance(context.job, operation).unheard)
    what = phrases.waited_in(operation) if operation else "communication"
    on_gpu = gpu_errors.next_step(code, first.failure.text, name_ranks(culprits or alike))
    points_at, advice = on_gpu or _WHAT_TO_DO.get(code, _OTHERWISE)
    return Finding(
        kind="failed",
        summary=sentence(
            f"the {what} failed on {name_ranks(alike)} ({code.label.replace('_', ' ')}):"
            f" {phrases.quote(first.failure.text)}"
        ),
        advice=advice,
        points_at=points_at,
        culprits=culprits,
        suspects=suspects,
        waiting=tuple(sorted(set(context.errors) - {*culprits, *suspects})),
        focus=operation,
        sides=(Side(alike, operation),),
    )


def _whole_job_ended(context: CheckContext, first: CommunicationError) -> bool:
    """A rank was killed or signalled just then, and `exited` found that it did not fall alone."""
    return any(
        rank.departure
        and (rank.departure.vanished or was_told_to_stop(rank))
        and rank.number not in context.errors
        and abs(rank.departure.left_at - first.at) <= _EXPLANATION_SECONDS
        and (rank.stop_signal_at is None or rank.stop_signal_at <= first.at + RELAY_LAG)
        for rank in context.ranks
    )
