"""What must agree at one sequence number, by each op's own rule. Digests are made by the same rule."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankwatch.daemon.model.snapshot import Channel, ChannelKind, Job, Operation, Signature, State, Track

# Operations kept for each track while its peers catch up. A rank further ahead is not compared.
MAX_COMPARED = 8_192
# After this long, a call that is still in its backend is not going to be refused.
SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class BadSplit:
    sender: Operation
    receiver: Operation
    sent: int
    expected: int


def settled(track: Track) -> int:
    """The last sequence number that cannot be given back. A start is written before its call is checked."""
    last = track.operation(track.started)
    if last is None or last.state is not State.PENDING or last.taken:
        return track.started
    return track.started - (track.rank.heard_until - last.started_at < SETTLE_SECONDS)


def watched_tracks(channel: Channel) -> list[Track]:
    return [track for track in channel.tracks.values() if track.rank.watched]


def known_operations(tracks: Iterable[Track], sequence: int) -> list[Operation]:
    return [op for track in tracks if (op := track.operation(sequence)) and op.signature]


def sequences_to_compare(job: Job, channel: Channel, last: int) -> list[int] | range:
    """From the first that is not yet agreed up to `last`, less those that are no longer kept."""
    first = channel.agreed + 1
    if job.compare_limit:
        last = min(last, channel.agreed + job.compare_limit)
    if last - first <= MAX_COMPARED:
        return range(first, last + 1)
    return [first, *range(last - MAX_COMPARED, last + 1)]


def what_must_be_equal(channel: Channel, signature: Signature) -> tuple[object, ...]:
    if channel.kind is not ChannelKind.PAIR:
        return signature.agreement
    return (signature.dtype,) if allows_spare_room(channel) else (signature.dtype, signature.elements)


def allows_spare_room(channel: Channel) -> bool:
    """Gloo fills the front of a larger buffer, and programs rely on that for messages of unknown length."""
    return channel.kind is ChannelKind.PAIR and channel.backend == "gloo"


def room(signature: Signature) -> int:
    """Over both ends of a message, the sum must not be negative."""
    return -signature.elements if signature.op == "send" else signature.elements


def splits_by_member(splits: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Empty where they are not known. What rank i sends to j must be what j expects from i."""
    if len(splits) == 1:
        return splits * size
    return splits if len(splits) == size else ()


def disagree(channel: Channel, operations: Sequence[Operation]) -> bool:
    signatures = [op.signature for op in operations if op.signature]
    if len(signatures) < 2:
        return False
    first = what_must_be_equal(channel, signatures[0])
    if channel.kind is ChannelKind.PAIR:
        return what_must_be_equal(channel, signatures[1]) != first or sum(map(room, signatures)) < 0
    for signature in signatures:
        if signature.agreement != first:
            return _differ_in_what_is_known(signatures)
    return signatures[0].op == "all_to_all" and bool(bad_splits(channel, operations))


def _differ_in_what_is_known(signatures: Sequence[Signature]) -> bool:
    """On torch 2.6, the reduce op of a call from C++ is not known."""
    reduce_ops = {signature.reduce_op for signature in signatures} - {""}
    return len(reduce_ops) > 1 or len({signature.agreement[:-1] for signature in signatures}) > 1


def bad_splits(channel: Channel, operations: Sequence[Operation]) -> list[BadSplit]:
    size, place = len(channel.members), {member: index for index, member in enumerate(channel.members)}
    known = [(operation, operation.signature) for operation in operations if operation.signature]
    senders = [(op, place[op.rank], splits_by_member(each.send_splits, size)) for op, each in known]
    receivers = [(op, place[op.rank], splits_by_member(each.receive_splits, size)) for op, each in known]
    return [
        BadSplit(sender, receiver, sent[destination], expected[source])
        for sender, source, sent in senders
        for receiver, destination, expected in receivers
        if sent and expected and sent[destination] != expected[source]
    ]
