"""Members that disagree."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rankwatch.diagnosis.model.agreement import BadSplit
from rankwatch.diagnosis.model.calls import CallPath
from rankwatch.diagnosis.model.classes import count_in, ranks_in
from rankwatch.diagnosis.model.snapshot import ChannelKind, Operation, Rank
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording import phrases
from rankwatch.present.wording.parting import place
from rankwatch.present.wording.words import Words

SILENTLY_WRONG = "It finished without an error, so its results are wrong and nothing else will say so."

_MAX_SPLITS_NAMED = 8
_OWN_GPU = "Give each rank its own GPU: call torch.cuda.set_device(local_rank) before the first collective."


def collective(sides: Sequence[Sequence[Operation]], decided: bool, raced: bool, silent: int) -> Words:
    """The largest side comes first. `silent` members have not been heard."""
    usual, example, odd = sides[0][0], sides[1][0], ranks_in(each for side in sides[1:] for each in side)
    same_op = phrases.op_name(example) == phrases.op_name(usual)
    others = count(count_in(sides[0]), "other rank") if decided and count_in(sides[0]) > 1 else _who(sides[0])
    theirs = f"passed {_passed(usual)}" if same_op else f"called {phrases.op_name(usual)}"
    own = f"called {phrases.op_name(example)}" + (f" with {_passed(example)}" if same_op else "")
    more = f", and {count(len(odd) - count_in(sides[1]), 'more rank')} differed too" if len(sides) > 2 else ""
    notes: tuple[str, ...] = ()
    if raced:
        notes = ("Two threads used this group at the same moment, so their order is not certain.",)
    elif not decided:
        reason = f"{count(silent, 'member')} may still change it" if silent else "no side is the largest"
        notes = (f"There is no majority to go by: {reason}.",)
    return Words(
        summary=sentence(f"{_who(sides[1])} {own} where {others} {theirs}{more}"),
        advice=_advice(sides[1], sides[0], name_ranks(odd) if decided and not raced else ""),
        notes=notes,
    )


def message(send: Operation, receive: Operation) -> Words:
    return Words(
        summary=f"Rank {send.rank} sent {_passed(send)}"
        f" where rank {receive.rank} expected {_passed(receive)}.",
        advice=f"Make the send{_at(send)} and the receive{_at(receive)} agree, or look for a message that one"
        " side skipped before.",
    )


def splits(bad: Sequence[BadSplit]) -> Words:
    lines = [
        f"rank {split.sender.rank} sends {count(split.sent, 'element')} to rank {split.receiver.rank},"
        f" which expects {split.expected:,}"
        for split in bad[:_MAX_SPLITS_NAMED]
    ]
    more = f", and {count(len(bad) - 1, 'more pair')} disagree" if len(bad) > 1 else ""
    return Words(
        summary=f"In all_to_all, {lines[0]}{more}.",
        advice=f"Derive the receive splits{_at(bad[0].receiver)} from the send splits{_at(bad[0].sender)}:"
        " exchange the sizes first.",
        notes=tuple(map(sentence, lines[1:])),
    )


def shared_gpu(uuid: str, operations: Sequence[Operation]) -> Words:
    where = f"{_who(operations)} of {phrases.group_label(operations[0].channel)}"
    return Words(summary=sentence(f"{where} are on one GPU, {uuid}"), advice=_OWN_GPU)


def shared_gpu_reported_by(ranks: Collection[int]) -> Words:
    return Words(summary=f"NCCL found ranks on one GPU, as {name_ranks(ranks)} reported.", advice=_OWN_GPU)


def claimed_twice(ranks: Sequence[Rank], initialisation: Operation | None) -> Words:
    who, first = [rank.number for rank in ranks], ranks[0]
    where = " and ".join(f"pid {each.pid} on {each.host}" for each in (first.placement, *first.rivals))
    return Words(
        summary="More than one process joined init_process_group as"
        f" {'each of ' * (len(who) > 1)}{name_ranks(who)}.",
        advice=f"Give init_process_group{_at(initialisation)} the global rank, not the local one, and"
        " check that"
        " each node has a node rank of its own.",
        points_at="code",
        notes=(f"Rank {first.number} is claimed by {where}.",),
    )


def again(operation: Operation, summary: str) -> str:
    return f"Again at {phrases.position(operation)} of {phrases.group_label(operation.channel)}: {summary}"


def _who(operations: Sequence[Operation]) -> str:
    return name_ranks(ranks_in(operations))


def _passed(operation: Operation) -> str:
    return phrases.arguments(operation.signature)


def _at(operation: Operation | None) -> str:
    site = phrases.call_site(operation)
    return f" at {site}" if site else ""


def _advice(odd_side: Sequence[Operation], usual_side: Sequence[Operation], who: str) -> str:
    """`who` is empty where the sides cannot be told apart."""
    odd, usual = odd_side[0], usual_side[0]
    paths = [each.signature.path if each.signature else CallPath() for each in (odd, usual)]
    site, usual_site = place(paths[0], paths), place(paths[1], paths)
    both = sentence(f"{_who(odd_side)} called from {site}, and {_who(usual_side)} from {usual_site}")
    lines = (
        ""
        if not any(path.own for path in paths)
        else f"All called from {site}. "
        if site == usual_site
        else f"{both} "
    )
    if odd.channel.kind is ChannelKind.CREATION:
        return f"{lines}Every rank must call new_group with the same ranks in the same order, members or not."
    if odd.flow != usual.flow:
        return f"{lines}Two threads share this group. Give the background thread a group of its own."
    if lines and site == usual_site:
        return f"{lines}Look for data or a branch that differs {f'on {who}' if who else 'between ranks'}."
    return (
        f"{lines}Look for a branch that only {who or 'one side'} took, or a loop that ran longer on one side."
    )
