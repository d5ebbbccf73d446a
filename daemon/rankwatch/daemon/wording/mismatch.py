"""Members that disagree."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rankwatch.daemon.model.agreement import BadSplit
from rankwatch.daemon.model.snapshot import ChannelKind, Operation
from rankwatch.daemon.wording import phrases
from rankwatch.daemon.wording.words import Words
from rankwatch.proto.text import count, name_ranks, sentence

SILENTLY_WRONG = "It finished without an error, so its results are wrong and nothing else will say so."

_MAX_SPLITS_NAMED = 8
_OWN_GPU = "Give each rank its own GPU: call torch.cuda.set_device(local_rank) before the first collective."


def collective(sides: Sequence[Sequence[Operation]], decided: bool, raced: bool, silent: int) -> Words:
    """The largest side comes first. `silent` members have not been heard."""
    usual, example, odd = sides[0][0], sides[1][0], [each.rank for side in sides[1:] for each in side]
    same_op = phrases.op_name(example) == phrases.op_name(usual)
    others = count(len(sides[0]), "other rank") if decided and len(sides[0]) > 1 else _who(sides[0])
    theirs = f"passed {_passed(usual)}" if same_op else f"called {phrases.op_name(usual)}"
    own = f"called {phrases.op_name(example)}" + (f" with {_passed(example)}" if same_op else "")
    more = f", and {count(len(odd) - len(sides[1]), 'more rank')} differed too" if len(sides) > 2 else ""
    notes: tuple[str, ...] = ()
    if raced:
        notes = ("Two threads used this group at the same moment, so their order is not certain.",)
    elif not decided:
        reason = f"{count(silent, 'member')} may still change it" if silent else "no side is the largest"
        notes = (f"There is no majority to go by: {reason}.",)
    return Words(
        summary=sentence(f"{_who(sides[1])} {own} where {others} {theirs}{more}"),
        advice=_advice(example, usual, name_ranks(odd) if decided and not raced else ""),
        notes=notes,
    )


def message(send: Operation, receive: Operation) -> Words:
    return Words(
        summary=f"Rank {send.rank} sent {_passed(send)}"
        f" where rank {receive.rank} expected {_passed(receive)}.",
        advice="Make the send and the receive agree, or look for a message that one side skipped before.",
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
        advice="Derive each rank's receive splits from the others' send splits: exchange the sizes first.",
        notes=tuple(map(sentence, lines[1:])),
    )


def shared_gpu(uuid: str, operations: Sequence[Operation]) -> Words:
    where = f"{_who(operations)} of {phrases.group_label(operations[0].channel)}"
    return Words(summary=sentence(f"{where} are on one GPU, {uuid}"), advice=_OWN_GPU)


def shared_gpu_reported_by(ranks: Collection[int]) -> Words:
    return Words(summary=f"NCCL found ranks on one GPU, as {name_ranks(ranks)} reported.", advice=_OWN_GPU)


def again(operation: Operation, summary: str) -> str:
    return f"Again at {phrases.position(operation)} of {phrases.group_label(operation.channel)}: {summary}"


def _who(operations: Sequence[Operation]) -> str:
    return name_ranks(operation.rank for operation in operations)


def _passed(operation: Operation) -> str:
    return phrases.arguments(operation.signature)


def _advice(odd: Operation, usual: Operation, who: str) -> str:
    site, usual_site = phrases.call_site(odd), phrases.call_site(usual)
    if odd.channel.kind is ChannelKind.CREATION:
        where = f" Look at {site}." if site else ""
        return f"Every rank must call new_group with the same ranks in the same order, members or not.{where}"
    agreed = f"They agreed up to collective {odd.sequence - 1}. " if odd.sequence > 1 else ""
    if odd.flow != usual.flow:
        return f"{agreed}Two threads share this group. Give the background thread a group of its own."
    if site and site == usual_site:
        whose = f"on {who}" if who else "between ranks"
        return f"{agreed}All called from {site}, so look for data or a branch that differs {whose}."
    before = f" before {site}" if site else ""
    return f"{agreed}Look for a branch that only {who or 'some ranks'} took{before}."
