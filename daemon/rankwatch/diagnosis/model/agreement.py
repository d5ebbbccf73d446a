"""What must agree at one sequence number, by each op's own rule. Digests are made by the same rule."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import ne

from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Job, Operation, State, Track

# Operations kept for each track while its peers catch up. A rank further ahead is not compared.
MAX_COMPARED = 8_192
# After this long, a call that is still in its backend is not going to be refused.
REFUSAL_SECONDS = 0.5
# Enough to tell whether one member has a part in them all, which it can in only two for each member.
_BAD_SPLITS_PER_MEMBER = 4

_Splits = list[tuple[Operation, tuple[int, ...]]]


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
    return track.started - (track.rank.heard_until - last.started_at < REFUSAL_SECONDS)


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
    return signatures[0].op == "all_to_all" and any(_bad_splits(channel, operations))


def _differ_in_what_is_known(signatures: Sequence[Signature]) -> bool:
    """On torch 2.6, the reduce op of a call from C++ is not known."""
    reduce_ops = {signature.reduce_op for signature in signatures} - {""}
    return len(reduce_ops) > 1 or len({signature.agreement[:-1] for signature in signatures}) > 1


def bad_splits(channel: Channel, operations: Sequence[Operation]) -> list[BadSplit]:
    """By sender. Of very many, the first."""
    most = max(_BAD_SPLITS_PER_MEMBER * len(operations), 4_096)
    return list(itertools.islice(_bad_splits(channel, operations), most))


def _bad_splits(channel: Channel, operations: Sequence[Operation]) -> Iterator[BadSplit]:
    size, known = len(channel.members), [(op, op.signature) for op in operations if op.signature]
    senders = [(op, each.send_splits) for op, each in known if len(each.send_splits) in (1, size)]
    receivers = [(op, each.receive_splits) for op, each in known if len(each.receive_splits) in (1, size)]
    if all(len(splits) == 1 for _, splits in (*senders, *receivers)):
        by_count = defaultdict(list)
        for receiver, (count,) in receivers:
            by_count[count].append(receiver)
        for sender, (sent,) in senders:
            yield from (
                BadSplit(sender, op, sent, n) for n, ops in by_count.items() if n != sent for op in ops
            )
    elif receivers:
        yield from _bad_uneven_splits(channel, senders, receivers)


def _bad_uneven_splits(channel: Channel, senders: _Splits, receivers: _Splits) -> Iterator[BadSplit]:
    """Whole rows are compared at once, since there are as many counts as pairs of members."""
    size, place = len(channel.members), {member: index for index, member in enumerate(channel.members)}
    receivers = sorted(receivers, key=lambda each: place[each[0].rank])
    destinations = [place[receiver.rank] for receiver, _ in receivers]
    by_source = {place[sender.rank]: (sender, splits) for sender, splits in senders}
    columns = zip(*(splits_by_member(splits, size) for _, splits in receivers), strict=True)
    for source, expected in enumerate(columns):
        if source in by_source:
            sender, sent = by_source[source][0], splits_by_member(by_source[source][1], size)
            sent = sent if len(destinations) == size else tuple(map(sent.__getitem__, destinations))
            for at in (
                itertools.compress(itertools.count(), map(ne, sent, expected)) if sent != expected else ()
            ):
                yield BadSplit(sender, receivers[at][0], sent[at], expected[at])
