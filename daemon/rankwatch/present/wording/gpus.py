"""Work on a GPU that does not finish."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rankwatch.diagnosis.model.snapshot import ChannelKind, Operation
from rankwatch.present.text import sentence
from rankwatch.present.wording import phrases
from rankwatch.present.wording.phrases import subject, waited_in
from rankwatch.present.wording.stalls import Doubt, check_the_network, not_sure
from rankwatch.present.wording.words import Words

Ranks = Collection[int]

_IF_ONLY_SLOW = "If the work is only slow, this closes by itself."


def never_reached(
    named: Ranks,
    operation: Operation,
    waiters: Ranks,
    awaited_in: Operation,
    doubts: Mapping[int, Doubt | None],
) -> Words:
    where = operation.track.rank.placement
    gpu = f"rank {operation.rank}'s GPU ({', '.join(filter(None, (where.host, where.device)))})"
    waiting = subject(waiters, "waits", "wait")
    is_same = awaited_in.channel is operation.channel and awaited_in.sequence == operation.sequence
    summary = f"{gpu} has not reached {_numbered(operation)}" + (
        f", in which {waiting}" if is_same else f", while {waiting} for it in {waited_in(awaited_in)}"
    )
    if others := set(named) - {operation.rank}:
        summary += f"; the {_gpus_of(others)} fallen behind too"
    advice = (
        f"It is still in work that rank {operation.rank} launched before {_call(operation)}. Look there for"
        " a kernel that does not end, and on its host in dmesg for Xid errors."
    )
    if doubts[operation.rank] is Doubt.SHARED_LINK:
        advice = f"{check_the_network(named)} {advice}"
    elif doubts[operation.rank] is Doubt.IN_A_LIBRARY:
        advice += " It may be a library's own communication: check that all ranks made that call."
    return Words(
        summary=sentence(summary), advice=advice, advice_while_running=_IF_ONLY_SLOW, notes=not_sure(doubts)
    )


def nobody_reaches(ranks: Ranks, first: Operation) -> Words:
    return Words(
        summary=sentence(
            f"the {_gpus_of(ranks)} not reached {_numbered(first)}, and no other GPU waits there"
        ),
        advice=f"Look for a kernel that does not end, launched before {_call(first)}.",
        advice_while_running=_IF_ONLY_SLOW,
    )


def endless_replay(ranks: Ranks, first: Operation) -> Words:
    return Words(
        summary=sentence(
            f"the {_gpus_of(ranks)} not finished the replay of a CUDA graph that begins with"
            f" {_numbered(first)}"
        ),
        advice=f"Nothing shows where in a graph a GPU is. Run the code around {_call(first)} without the"
        " graph, to see which operation or kernel it is.",
        advice_while_running=_IF_ONLY_SLOW,
    )


def endless_shutdown(ranks: Ranks, first: Operation) -> Words:
    return Words(
        summary=sentence(
            f"{subject(ranks, 'waits', 'wait')} in destroy_process_group for GPU work that does not"
            f" finish, from the {waited_in(first)} on"
        ),
        advice="Call torch.cuda.synchronize() before destroy_process_group, during which torch does not show"
        f" how far a GPU has got. {_IF_ONLY_SLOW}",
    )


def _gpus_of(ranks: Ranks) -> str:
    return f"{'GPU' if len(ranks) == 1 else 'GPUs'} of {subject(ranks, 'has', 'have')}"


def _numbered(operation: Operation) -> str:
    """Such as `all_reduce 1841 on default_pg`."""
    if operation.channel.kind is not ChannelKind.COLLECTIVE:
        return f"its {waited_in(operation)}"
    return f"{phrases.op_name(operation)} {operation.sequence} on {phrases.group_label(operation.channel)}"


def _call(operation: Operation) -> str:
    site = phrases.call_site(operation)
    return f"the call at {site}" if site else "that call"
