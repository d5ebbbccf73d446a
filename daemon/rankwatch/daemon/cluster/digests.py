"""Digests of a range of a channel's operations, which are equal on all hosts whose ranks agree.

A digest goes by a key that all hosts work out alike, so a lead compares plain numbers, and need not know a
large job's hundreds of thousands of channels. The range (after, until] leaves out `after`.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Iterable
from typing import NamedTuple, cast

from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.history import signatures_of
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Track
from rankwatch.proto.v1.peer_pb2 import Digests

MASK = 2**64 - 1
MAX_PARTS = 32  # into which a lead has a range split
# Of a key, those that stand for the range. The rest are its channel's.
RANGE_BITS = 18


class Digest(NamedTuple):
    """Those of neighbouring ranges add up."""

    value: int = 0  # of what all members must agree on
    # Over all hosts it sums to 0 if all-to-all splits fit, and to no less if Gloo's messages fit.
    balance: int = 0
    balanced: int = 0  # how many operations have a part in that

    def plus(self, other: Digest) -> Digest:
        return Digest(*map(operator.add, self, other))

    def minus(self, other: Digest) -> Digest:
        return Digest(*map(operator.sub, self, other))


def channel_key(channel: Channel) -> int:
    group, members = channel.group, channel.members
    ends = tuple(members) if channel.kind is ChannelKind.PAIR else (members[0], members[-1], len(members))
    named = group and (group.name, group.incarnation)
    return (
        _hash((channel.kind.value, named, channel.backend, channel.tag, channel.variant, ends)) >> RANGE_BITS
    )


def range_key(of_channel: int, after: int, until: int) -> int:
    """The sum tells apart ranges that do not overlap, and round ones of any size."""
    return of_channel << RANGE_BITS | (after + until) % (1 << RANGE_BITS)


def point_key(channel: Channel, sequence: int) -> int:
    return range_key(channel_key(channel), 0, sequence if channel.aligned else 0)


def bounds(after: int, until: int, parts: int) -> list[int]:
    """Part i is (bounds[i], bounds[i + 1]]."""
    return [after + (until - after) * index // parts for index in range(parts + 1)]


def comparable_tracks(channel: Channel) -> list[Track]:
    """None unless their sequence numbers mean the same on other hosts."""
    tracks = agreement.watched_tracks(channel)
    return tracks if channel.aligned and all(t.counted and t.base_is_exact for t in tracks) else []


def digest(channel: Channel, after: int, until: int) -> Digest | None:
    """None if an operation is not known. The host's own check compares its members with each other."""
    tracks, sequences = comparable_tracks(channel), range(after + 1, until + 1)
    signatures = signatures_of(tracks[0], sequences) if tracks else [None]
    if None in signatures:
        return None
    calls = cast(list[Signature], signatures)
    hashes = {each: _hash(agreement.what_must_be_equal(channel, each)) for each in set(calls)}
    # Odd factors, so that the same operations in another order give another sum.
    value = sum(map(operator.mul, range(2 * after + 3, 2 * until + 2, 2), map(hashes.get, calls)))
    if agreement.allows_spare_room(channel):
        return Digest(value, sum(map(agreement.room, calls)), len(calls))
    if all(each.op != "all_to_all" for each in hashes):
        return Digest(value)
    exchanges = [n for n, each in zip(sequences, calls, strict=True) if each.op == "all_to_all"]
    balance = 0
    for track in tracks:
        to_peers, from_peers = _weights(tuple(channel.members), track.rank.number)
        for sequence in exchanges:
            if (own := track.signature(sequence)) is None:
                return None
            surplus = to_peers.times(own.send_splits) - from_peers.times(own.receive_splits)
            balance += (2 * sequence + 1) * surplus
    return Digest(value, balance, len(exchanges))


def write_digest(told: Digests, channel: Channel, key: int, found: Digest) -> None:
    told.keys.append(key)
    told.values.append(found.value & MASK)
    if found.balanced:
        told.balance_keys.append(key)
        told.balances.append(found.balance & MASK)
        told.members_here.append(len(agreement.watched_tracks(channel)))
        told.members.append(len(channel.members))
        told.may_be_positive.append(agreement.allows_spare_room(channel))


class _Weights:
    """One for each member, of what a rank sends to it or expects from it."""

    def __init__(self, weights: Iterable[int]) -> None:
        self._weights = tuple(weights)
        self._sum = sum(self._weights)

    def times(self, splits: tuple[int, ...]) -> int:
        if len(splits) == 1:
            return splits[0] * self._sum
        return sum(map(operator.mul, self._weights, splits)) if len(splits) == len(self._weights) else 0


@functools.lru_cache(maxsize=16_384)
def _hash(what: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(what).encode(), digest_size=8).digest(), "little")


@functools.lru_cache(maxsize=64)
def _weights(members: tuple[int, ...], rank: int) -> tuple[_Weights, _Weights]:
    sent = _Weights(_pair_hash(rank, peer) for peer in members)
    return sent, _Weights(_pair_hash(peer, rank) for peer in members)


def _pair_hash(source: int, destination: int) -> int:
    mixed = (source << 32 | destination) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019 & MASK
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & MASK | 1
