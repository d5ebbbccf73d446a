"""Which hosts are on which side, where the digests that all hosts of a large job send unasked differ."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.digests import RANGE_BITS
from rankwatch.daemon.cluster.lead.comparison import DigestTable
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.proto.v1.peer_pb2 import Digests

MAX_KEYS_OF_A_HOST = 2_048
MAX_VOTES = 4
MAX_RANGES_IN_A_VOTE = 16
MAX_CHANNELS_REMEMBERED = 4_096
# In heartbeats.
_AGE, _VOTE_KEPT = 1.5, 4
# Tracing a difference takes several rounds, which are slow on a busy lead.
_LEAST_KEPT_SECONDS = 30.0
# A channel that has differed is not voted on again for this long.
_QUIET_SECONDS = 600.0

Sides = defaultdict[int, dict[Host, None]]  # by digest


@dataclass(eq=False)
class Vote:
    """On one channel. Hosts choose the sizes of their ranges, so the same operation can be in several."""

    began_at: float
    ranges: dict[int, Sides] = field(default_factory=dict)  # by key
    unbalanced_at: Host | None = None  # the last to have a part in a balance that is wrong
    has_been_traced: bool = False

    def sides_at(self, sequence: int) -> Iterator[Sides]:
        """Of each range that has that operation."""
        return (each for key, each in self.ranges.items() if abs(_apart(key, 2 * sequence - 1)) < _size(key))


class Votes:
    def __init__(self) -> None:
        self.open: dict[int, Vote] = {}  # by the channel's key
        self._table = DigestTable()
        self._aged_at = 0.0
        self._sent: dict[Host, bytes] = {}  # the latest keys, packed
        self._differed_at: dict[int, float] = {}

    def take(self, host: Host, told: Digests, now: float) -> bool:
        """True if a vote has changed."""
        keys, values, has_changed = told.keys[:], told.values[:], False
        for key, first in self._table.differing(keys, values).items():
            if (vote := self._vote_on(key, now)) and _bears_on(key, vote):
                # All that came before agreed, or the range would have been taken up then.
                wanted = array("Q", [key]).tobytes()
                before = (each for each, sent in self._sent.items() if wanted in sent)
                vote.ranges[key] = defaultdict(dict, {first: dict.fromkeys(before)})
        for key in self._table.unbalanced(told) if told.balance_keys else ():
            if vote := self._vote_on(key, now):
                vote.unbalanced_at, has_changed = host, True
        # More than come between two hosts' reports of one range.
        kept = min(4 * len(keys) + 256, MAX_KEYS_OF_A_HOST)
        self._sent[host] = (self._sent.get(host, b"") + array("Q", keys).tobytes())[-8 * kept :]
        for vote in self.open.values():
            for key in vote.ranges.keys() & keys:
                vote.ranges[key][values[keys.index(key)]][host], has_changed = None, True
        return has_changed

    def forget(self, host: Host) -> None:
        self._sent.pop(host, None)
        for sides in (sides for vote in self.open.values() for sides in vote.ranges.values()):
            for hosts in sides.values():
                hosts.pop(host, None)

    def age(self, heartbeat: float, now: float) -> list[Vote]:
        """Returns the votes that are over."""
        if now - self._aged_at >= _AGE * heartbeat:
            self._aged_at = now
            self._table.age()
        kept = max(_VOTE_KEPT * heartbeat, _LEAST_KEPT_SECONDS)
        over = [key for key, vote in self.open.items() if now - vote.began_at > kept]
        return list(map(self.open.pop, over))

    def _vote_on(self, key: int, now: float) -> Vote | None:
        channel = key >> RANGE_BITS
        is_quiet = now - self._differed_at.get(channel, -_QUIET_SECONDS) < _QUIET_SECONDS
        if not is_quiet and len(self.open) < MAX_VOTES:
            if len(self._differed_at) >= MAX_CHANNELS_REMEMBERED:
                self._differed_at.clear()
            self._differed_at[channel] = now
            self.open.setdefault(channel, Vote(now))
        return self.open.get(channel)


def _bears_on(key: int, vote: Vote) -> bool:
    """It is new, and may hold the first difference: it begins before the others end."""
    is_new = key not in vote.ranges and len(vote.ranges) < MAX_RANGES_IN_A_VOTE
    return is_new and all(_apart(key, other) < _size(key) + _size(other) for other in vote.ranges)


def _size(key: int) -> int:
    """Of a round range, the sum of whose bounds is an odd multiple of that."""
    return key & -key


def _apart(key: int, other: int) -> int:
    """Twice the distance from the middle of the other range to the middle of this one."""
    half = 1 << RANGE_BITS - 1
    return (key - other + half) % (2 * half) - half
