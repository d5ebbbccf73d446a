"""Digests of a stretch of a channel's operations, which are equal on all hosts whose ranks agree."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence

from rankwatch.daemon.model.agreement import watched_tracks
from rankwatch.daemon.model.snapshot import Channel, ChannelKind, Signature, Track

UNKNOWN = 0
MASK = 2**64 - 1


def bounds(after: int, until: int, parts: int) -> list[int]:
    """Part i is (bounds[i], bounds[i + 1]]."""
    return [after + (until - after) * index // parts for index in range(parts + 1)]


def digest(channel: Channel, after: int, until: int, parts: int) -> list[tuple[int, int]]:
    """A value and a balance for each part. The host's own check compares its members with each other."""
    tracks = watched_tracks(channel)
    edges = itertools.pairwise(bounds(after, until, parts))
    return [
        _part(channel, tracks, range(low + 1, high + 1)) if tracks else (UNKNOWN, 0) for low, high in edges
    ]


def _part(channel: Channel, tracks: list[Track], sequences: range) -> tuple[int, int]:
    value = balance = 0
    is_pair = channel.kind is ChannelKind.PAIR
    for sequence in sequences:
        if (signature := tracks[0].signature(sequence)) is None:
            return UNKNOWN, 0
        # An odd factor, so that the same operations in another order give another sum.
        value += (2 * sequence + 1) * _hash(
            (signature.dtype, signature.elements) if is_pair else signature.agreement
        )
        if signature.op == "all_to_all":
            for track in tracks:
                if (theirs := track.signature(sequence)) is None:
                    return UNKNOWN, 0
                balance += (2 * sequence + 1) * _balance(channel.members, track.rank.number, theirs)
    return value & MASK or 1, balance & MASK


@functools.lru_cache(maxsize=4_096)
def _hash(what: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(what).encode(), digest_size=8).digest(), "little")


def _balance(members: Sequence[int], rank: int, signature: Signature) -> int:
    sent, expected = (
        _spread(splits, len(members)) for splits in (signature.send_splits, signature.receive_splits)
    )
    total = sum(_pair_hash(rank, peer) * count for peer, count in zip(members, sent, strict=False))
    return total - sum(_pair_hash(peer, rank) * count for peer, count in zip(members, expected, strict=False))


def _spread(splits: tuple[int, ...], size: int) -> tuple[int, ...]:
    return splits * size if len(splits) == 1 else splits


def _pair_hash(source: int, destination: int) -> int:
    mixed = (source << 32 | destination) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019 & MASK
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & MASK | 1
