"""Operations and checkpoints that failed."""

from __future__ import annotations

from collections.abc import Collection

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.model.snapshot import CheckpointFailure, Failure, Operation, Rank
from rankwatch.present.text import duration, name_ranks, sentence
from rankwatch.present.wording import gpu_errors, phrases
from rankwatch.present.wording.words import Words

_WHAT_TO_DO = {
    FailureCode.OUT_OF_MEMORY: ("code", "Leave more GPU memory free. NCCL allocates outside torch's cache."),
    # A dead peer or a wrong interface gives the same texts as a broken link.
    FailureCode.NETWORK: ("neither", "Check the links and switches between the hosts of this group."),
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
_OF_A_FAILED_MEETING = (FailureCode.TIMEOUT, FailureCode.PEER_LOST, FailureCode.NETWORK)
_OTHERWISE = "neither", "Read the error in the log of the first rank that reported it."


def operation_failed(
    operation: Operation | None, failure: Failure, reporters: Collection[Rank], culprits: Collection[int]
) -> Words:
    ranks = [rank.number for rank in reporters]
    what = phrases.waited_in(operation) if operation else "communication"
    on_gpu = gpu_errors.next_step(failure.code, failure.text, name_ranks(culprits or ranks))
    points_at, advice = on_gpu or _WHAT_TO_DO.get(failure.code, _OTHERWISE)
    if operation and operation.channel.group is None and failure.code in _OF_A_FAILED_MEETING:
        points_at, advice = "neither", phrases.FAILED_MEETING
    elif operation is None and failure.code in _OF_A_FAILED_MEETING:
        advice = phrases.unseen_communication(reporters) or advice
    return Words(
        summary=sentence(
            f"the {what} failed on {name_ranks(ranks)} ({failure.code.label.replace('_', ' ')}):"
            f" {phrases.quote(failure.text)}"
        ),
        advice=advice,
        points_at=points_at,
        notes=(sentence(gpu_errors.CONTAINED),)
        if failure.code is FailureCode.DEVICE and not culprits
        else (),
    )


def timed_out_in_a_suspension(operation: Operation, ranks: Collection[int], seconds: float) -> Words:
    return Words(
        summary=f"The {phrases.waited_in(operation)} timed out on {name_ranks(ranks)} after being"
        f" suspended for {duration(seconds)}.",
        advice="A group's timeout runs on while the job is suspended. Give init_process_group one that is"
        " longer than any suspension, or have the scheduler requeue the job instead.",
    )


def checkpoint_failed(failure: CheckpointFailure, ranks: Collection[int], everywhere: bool) -> Words:
    error, who = failure.exception, "every rank" if everywhere else name_ranks(ranks)
    return Words(
        summary=sentence(
            f"the checkpoint {failure.operation} failed on {who} in phase {failure.phase}:"
            f" {error.type}: {phrases.quote(error.text)}"
        ),
        points_at="code" if error.call_site else "neither",
        advice=_advice(failure, who),
    )


def _advice(failure: CheckpointFailure, who: str) -> str:
    lost = " This checkpoint is incomplete, so keep the one before it." if failure.operation == "save" else ""
    if site := failure.exception.call_site:
        return f"Fix the {failure.exception.type} at {site}.{lost}"
    return f"Check the path, space and permissions of the storage on {who}, and the state dict.{lost}"
