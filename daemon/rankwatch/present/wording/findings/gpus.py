"""Work on a GPU that does not finish."""

from __future__ import annotations

from collections.abc import Collection

from rankwatch.diagnosis.checks.doubt import Doubt
from rankwatch.diagnosis.checks.gpu_work import EndlessReplay, EndlessShutdown, NobodyReaches
from rankwatch.diagnosis.checks.stalls.unreached import NeverReached
from rankwatch.diagnosis.model.snapshot import ChannelKind, Job, Operation
from rankwatch.present.wording.phrases import (
    check_the_network,
    group_label,
    op_name,
    subject,
    the_call,
    waited_in,
)
from rankwatch.present.wording.words import Words, words_for

_IF_ONLY_SLOW = "If the work is only slow, this closes by itself."


@words_for.register
def _never_reached(finding: NeverReached, job: Job) -> Words:
    operation, awaited_in = finding.focus, finding.sides[1].operation
    assert operation and awaited_in
    where = operation.track.rank.placement
    gpu = f"rank {operation.rank}'s GPU ({', '.join(filter(None, (where.host, where.device)))})"
    waiting = subject(finding.sides[1].ranks, "waits", "wait")
    is_same = awaited_in.channel is operation.channel and awaited_in.sequence == operation.sequence
    headline = f"{gpu} has not reached {_numbered(operation)}" + (
        f", in which {waiting}" if is_same else f", while {waiting} for it in {waited_in(awaited_in)}"
    )
    if others := set(finding.named) - {operation.rank}:
        headline += f"; the {_gpus_of(others)} fallen behind too"
    advice = (
        f"It is still in work that rank {operation.rank} launched before {the_call(operation)}. Look there"
        " for a kernel that does not end, and on its host in dmesg for Xid errors."
    )
    if operation.rank in finding.doubts.get(Doubt.SHARED_LINK, ()):
        advice = f"{check_the_network(finding.named)} {advice}"
    elif operation.rank in finding.doubts.get(Doubt.IN_A_LIBRARY, ()):
        advice += " It may be a library's own communication: check that all ranks made that call."
    return Words(headline, advice, advice_while_running=_IF_ONLY_SLOW)


@words_for.register
def _nobody_reaches(finding: NobodyReaches, job: Job) -> Words:
    return Words(
        f"the {_gpus_of(finding.waiting)} not reached {_numbered(finding.focus)}, and no other GPU"
        " waits there",
        f"Look for a kernel that does not end, launched before {the_call(finding.focus)}.",
        advice_while_running=_IF_ONLY_SLOW,
    )


@words_for.register
def _endless_replay(finding: EndlessReplay, job: Job) -> Words:
    return Words(
        f"the {_gpus_of(finding.waiting)} not finished the replay of a CUDA graph that begins with"
        f" {_numbered(finding.focus)}",
        f"Nothing shows where in a graph a GPU is. Run the code around {the_call(finding.focus)} without the"
        " graph, to see which operation or kernel it is.",
        advice_while_running=_IF_ONLY_SLOW,
    )


@words_for.register
def _endless_shutdown(finding: EndlessShutdown, job: Job) -> Words:
    return Words(
        f"{subject(finding.waiting, 'waits', 'wait')} in destroy_process_group for GPU work that does not"
        f" finish, from the {waited_in(finding.focus)} on",
        "Call torch.cuda.synchronize() before destroy_process_group, during which torch does not show how"
        f" far a GPU has got. {_IF_ONLY_SLOW}",
    )


def _gpus_of(ranks: Collection[int]) -> str:
    return f"{'GPU' if len(ranks) == 1 else 'GPUs'} of {subject(ranks, 'has', 'have')}"


def _numbered(operation: Operation | None) -> str:
    """Such as `all_reduce 1841 on default_pg`."""
    if operation is None or operation.channel.kind is not ChannelKind.COLLECTIVE:
        return f"its {waited_in(operation)}"
    return f"{op_name(operation)} {operation.sequence} on {group_label(operation.channel)}"
