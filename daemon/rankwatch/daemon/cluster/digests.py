"""Digests of a range of a channel's operations, which are equal on all hosts whose ranks agree."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Sequence

from rankwatch.diagnosis.model.agreement import allows_spare_room, room, watched_tracks, what_must_be_equal
from rankwatch.diagnosis.model.history import signatures_of
from rankwatch.diagnosis.model.snapshot import Channel, Track

# Version 0, of the first release, takes a larger receive on Gloo for a difference.
VERSION = 1
UNKNOWN = 0
MASK = 2**64 - 1


class _Weights:
    """One for each member, of what a rank sends to it or expects from it."""

    def __init__(self, weights: Iterable[int]) -> None:
        self._weights = tuple(weights)
        self._sum = sum(self._weights)

    def times(self, splits: tuple[int, ...]) -> int:
        if len(splits) == 1:
            return splits[0] * self._sum
        return sum(map(operator.mul, self._weights, splits)) if len(splits) == len(self._weights) else 0


def bounds(after: int, until: int, parts: int) -> list[int]:
    """Part i is (bounds[i], bounds[i + 1]]."""
    return [after + (until - after) * index // parts for index in range(parts + 1)]


def digest(channel: Channel, after: int, until: int, parts: int, version: int) -> list[tuple[int, int]]:
    """A value and a balance for each part. The host's own check compares its members with each other."""
    tracks = watched_tracks(channel)
    edges = itertools.pairwise(bounds(after, until, parts))
    return [
        _part(channel, tracks, range(low + 1, high + 1), version) if tracks else (UNKNOWN, 0)
        for low, high in edges
    ]


def differ(channel: Channel, answers: Sequence[tuple[int, int]], from_every_member: bool) -> bool:
    """Each answer is one host's digest of the same part."""
    values = {value for value, _ in answers}
    if len(values - {UNKNOWN}) > 1:
        return True
    if not from_every_member or UNKNOWN in values:
        return False
    balance = sum(balance for _, balance in answers) & MASK
    return balance > MASK // 2 if allows_spare_room(channel) else balance != 0


def value_of(channel: Channel, track: Track, sequences: range) -> int | None:
    """Without balances. The values of neighbouring ranges add up. None if an operation is not known."""
    signatures = signatures_of(track, sequences)
    hashes = {each: each and _hash(what_must_be_equal(channel, each)) for each in set(signatures)}
    if None in hashes:
        return None
    return sum(
        map(operator.mul, range(2 * sequences.start + 1, 2 * sequences.stop, 2), map(hashes.get, signatures))
    )


def _part(channel: Channel, tracks: list[Track], sequences: range, version: int) -> tuple[int, int]:
    value = balance = 0
    weights: dict[Track, tuple[_Weights, _Weights]] = {}
    for sequence in sequences:
        if (signature := tracks[0].signature(sequence)) is None:
            return UNKNOWN, 0
        equal = what_must_be_equal(channel, signature)
        if allows_spare_room(channel) and version:
            balance += room(signature)
        elif allows_spare_room(channel):
            equal = (*equal, signature.elements)
        # An odd factor, so that the same operations in another order give another sum.
        value += (2 * sequence + 1) * _hash(equal)
        for track in tracks if signature.op == "all_to_all" else ():
            if (theirs := track.signature(sequence)) is None:
                return UNKNOWN, 0
            if track not in weights:
                weights[track] = _weights(tuple(channel.members), track.rank.number)
            to_peers, from_peers = weights[track]
            own = to_peers.times(theirs.send_splits) - from_peers.times(theirs.receive_splits)
            balance += (2 * sequence + 1) * own
    return value & MASK or 1, balance & MASK


@functools.lru_cache(maxsize=4_096)
def _hash(what: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(what).encode(), digest_size=8).digest(), "little")


@functools.lru_cache(maxsize=64)
def _weights(members: tuple[int, ...], rank: int) -> tuple[_Weights, _Weights]:
    return _Weights(_pair_hash(rank, peer) for peer in members), _Weights(
        _pair_hash(peer, rank) for peer in members
    )


def _pair_hash(source: int, destination: int) -> int:
    mixed = (source << 32 | destination) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019 & MASK
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & MASK | 1
