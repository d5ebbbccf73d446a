"""What must agree at one sequence number, by each op's own rule."""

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


def disagree(channel: Channel, operations: Sequence[Operation]) -> bool:
    signatures = [op.signature for op in operations if op.signature]
    if len(signatures) < 2:
        return False
    first = signatures[0]
    if channel.kind is ChannelKind.PAIR:
        sent, expected = signatures if first.op == "send" else signatures[::-1]
        return not _fits(sent, expected, channel.backend)
    agreement = first.agreement
    for signature in signatures:
        if signature.agreement != agreement:
            return _differ_in_what_is_known(signatures)
    return first.op == "all_to_all" and bool(bad_splits(channel, operations))


def _differ_in_what_is_known(signatures: Sequence[Signature]) -> bool:
    """On torch 2.6, the reduce op of a call from C++ is not known."""
    reduce_ops = {signature.reduce_op for signature in signatures} - {""}
    return len(reduce_ops) > 1 or len({signature.agreement[:-1] for signature in signatures}) > 1


def bad_splits(channel: Channel, operations: Sequence[Operation]) -> list[BadSplit]:
    """What rank i sends to j must be what j expects from i."""
    size = len(channel.members)
    index = {member: place for place, member in enumerate(channel.members)}
    bad = []
    for sender in operations:
        for receiver in operations:
            if sender.signature and receiver.signature:
                sent = _split(sender.signature.send_splits, index[receiver.rank], size)
                expected = _split(receiver.signature.receive_splits, index[sender.rank], size)
                if sent is not None and expected is not None and sent != expected:
                    bad.append(BadSplit(sender, receiver, sent, expected))
    return bad


def _split(splits: tuple[int, ...], place: int, size: int) -> int | None:
    if len(splits) == 1:
        return splits[0]
    return splits[place] if len(splits) == size else None


def _fits(sent: Signature, expected: Signature, backend: str) -> bool:
    # Gloo fills the front of a larger buffer, and programs rely on that for messages of unknown length.
    room = sent.elements <= expected.elements if backend == "gloo" else sent.elements == expected.elements
    return room and sent.dtype == expected.dtype
