"""Names for a channel and for places in it that are equal on all hosts, and need no definition."""

from __future__ import annotations

import hashlib

from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind

# Of a cut's key. The rest are its channel's.
SEQUENCE_BITS = 18
_MASK = 2**64 - 1


def channel_key(channel: Channel) -> int:
    group, members = channel.group, channel.members
    ends = tuple(members) if channel.kind is ChannelKind.PAIR else (members[0], members[-1], len(members))
    named = group and (group.name, group.incarnation)
    what = channel.kind.value, named, channel.backend, channel.tag, channel.variant, ends
    digest = hashlib.blake2b(repr(what).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> SEQUENCE_BITS


def cut_key(of_channel: int, sequence: int) -> int:
    return of_channel << SEQUENCE_BITS | sequence % (1 << SEQUENCE_BITS)


def point_key(channel: Channel, sequence: int) -> int:
    return (channel_key(channel) << SEQUENCE_BITS) + (sequence if channel.aligned else 0) & _MASK
