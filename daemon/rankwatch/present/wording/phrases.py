"""Words for operations, groups and departures, shared by all checks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rankwatch.common.text import printable
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.pace import ChannelName
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group, Operation, Rank
from rankwatch.present.text import name_ranks, ranges

FAILED_MEETING = (
    "Check that all ranks use the same address and network interface. After destroy_process_group, give the"
    " next init_process_group a new port or file, since the old store may still hold the earlier addresses."
)

_MAX_SPLITS_SHOWN = 8
_MAX_QUOTED_CHARS = 160
_WHY_ALL_MUST_COME = {
    "split_group": " Every member of the parent group must call split_group.",
    "init_communicator": " A group's first sends make its NCCL communicator, which takes every member:"
    " call barrier on the group before them, or pass device_id to init_process_group.",
}


def op_name(operation: Operation) -> str:
    return operation.signature.op if operation.signature else "an operation"


def arguments(signature: Signature | None) -> str:
    if signature is None:
        return ""
    words = [f"{signature.dtype}[{signature.elements}]"] if signature.dtype else []
    if signature.reduce_op:
        words.append(f"op={signature.reduce_op}")
    if signature.root is not None:
        words.append(f"root={signature.root}")
    if signature.members:
        words.append(f"ranks={_members(signature.members)}")
    counts = {"parts": signature.parts, "sends": signature.send_splits, "expects": signature.receive_splits}
    words += [f"{name}={_counts(values)}" for name, values in counts.items() if values]
    return " ".join(words)


def group_label(channel: Channel) -> str:
    """Such as `default_pg`, `mesh_tp (group 3)` or `group 3`."""
    group = channel.group
    if group is None:
        return "the making of groups"
    return named_group(group)


def named_group(group: Group | ChannelName) -> str:
    if group.description == "default_pg":
        return group.description
    name = group.name if group.joint else group.name[:12]
    return f"{group.description} (group {name})" if group.description else f"group {name}"


def position(operation: Operation) -> str:
    channel, number = operation.channel, operation.sequence
    tag = f" with tag {channel.tag}" if channel.tag > 0 else ""
    if channel.kind is ChannelKind.PAIR:
        return f"message {number} from rank {channel.members[0]} to rank {channel.members[-1]}{tag}"
    if channel.kind is ChannelKind.ANY_SOURCE:
        return f"a message from any rank to rank {operation.rank}{tag}"
    if not channel.is_setup:
        return f"collective {number}"
    if channel.group or op_name(operation) == "init_process_group":
        return op_name(operation)
    return f"new_group call {number - 1}" if channel.aligned else "new_group"


def waited_in(operation: Operation) -> str:
    """Such as `all_reduce on default_pg`."""
    name = op_name(operation)
    return f"{name} on {group_label(operation.channel)}" if operation.channel.group else name


def call_site(operation: Operation | None) -> str:
    """Such as `train.py:212 in step`."""
    return operation.signature.call_site if operation and operation.signature else ""


def unseen_communication(ranks: Iterable[Rank]) -> str:
    """Advice for ranks that may be held in what cannot be watched. Empty if there are none."""
    partly_seen = [rank for rank in ranks if rank.blind_spots]
    if not partly_seen:
        return ""
    first = partly_seen[0]
    alike = name_ranks(rank.number for rank in partly_seen if rank.blind_spots[0] == first.blind_spots[0])
    return (
        f"The cause may lie in communication that rankwatch does not see on {alike}: {first.blind_spots[0]}."
        " Check that all who take part in that make the same calls."
    )


def why_all_must_come(operation: Operation) -> str:
    """A sentence with a space before it, for the operations that wait for ranks with no part in them."""
    if operation.signature and operation.signature.needs_all_ranks:
        return " With a device_id, every rank must call new_group, also those outside the group."
    return _WHY_ALL_MUST_COME.get(op_name(operation), "")


def subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Such as `rank 1 waits` or `ranks 0,2 wait`."""
    distinct = set(ranks)
    return f"{name_ranks(distinct)} {singular if len(distinct) == 1 else plural}"


def quote(text: str) -> str:
    return printable(" ".join(text.split()), _MAX_QUOTED_CHARS)


def _members(members: Sequence[int]) -> str:
    return f"[{ranges(members)}]" if list(members) == sorted(members) else _counts(members)


def _counts(values: Sequence[int]) -> str:
    more = ",…" if len(values) > _MAX_SPLITS_SHOWN else ""
    return f"[{','.join(map(str, values[:_MAX_SPLITS_SHOWN]))}{more}]"
