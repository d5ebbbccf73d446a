"""Compares the digests that all hosts of a very large job send at round sequence numbers.

Keys and digests are plain numbers, so the lead need not know the job's hundreds of thousands of channels.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.keys import SEQUENCE_BITS
from rankwatch.daemon.cluster.lead.host import Host

MAX_CUTS_KEPT = 2_000_000  # of each of two ages
MAX_KEYS_OF_A_HOST = 2_048
MAX_VOTES = 4
MAX_CHANNELS_REMEMBERED = 4_096
# In the hosts' intervals.
_AGE, _VOTE_KEPT = 1.25, 4
# A channel that has differed is not voted on again for this long.
_QUIET_SECONDS = 600.0


@dataclass(eq=False)
class Vote:
    """The hosts that have passed a cut at which digests differ."""

    key: int
    began_at: float
    hosts: defaultdict[int, dict[Host, None]] = field(default_factory=lambda: defaultdict(dict))  # by digest
    has_been_traced: bool = False


class Cuts:
    def __init__(self) -> None:
        self.votes: dict[int, Vote] = {}
        self._digests: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._aged_at = 0.0
        self._sent: dict[Host, tuple[array[int], array[int]]] = {}  # the latest two ages of keys
        self._differed_at: dict[int, float] = {}

    def take(self, host: Host, keys: list[int], digests: list[int], now: float) -> bool:
        """True if a vote has changed."""
        if len(self._digests) >= MAX_CUTS_KEPT:
            self._digests, self._older = {}, self._digests
        first = list(map(self._digests.setdefault, keys, map(self._older.get, keys, digests)))
        if first != digests:
            for key, known, own in zip(keys, first, digests, strict=True):
                if known != own:
                    self._begin_vote(key, known, now)
        recent = self._sent.setdefault(host, (array("Q"), array("Q")))[0]
        recent.extend(keys)
        del recent[:-MAX_KEYS_OF_A_HOST]
        voted = [key for key in self.votes if key in keys]
        for key in voted:
            self.votes[key].hosts[digests[keys.index(key)]][host] = None
        return bool(voted)

    def forget(self, host: Host) -> None:
        self._sent.pop(host, None)

    def age(self, interval: float, now: float) -> list[Vote]:
        """Returns the votes that are over."""
        if now - self._aged_at >= _AGE * interval:
            self._aged_at, self._digests, self._older = now, {}, self._digests
            self._sent = {host: (array("Q"), recent) for host, (recent, _) in self._sent.items()}
        over = [vote for vote in self.votes.values() if now - vote.began_at > _VOTE_KEPT * interval]
        return [self.votes.pop(vote.key) for vote in over]

    def _begin_vote(self, key: int, first: int, now: float) -> None:
        channel = key >> SEQUENCE_BITS
        if (
            len(self.votes) >= MAX_VOTES
            or now - self._differed_at.get(channel, -_QUIET_SECONDS) < _QUIET_SECONDS
        ):
            return
        if len(self._differed_at) >= MAX_CHANNELS_REMEMBERED:
            self._differed_at.clear()
        self._differed_at[channel] = now
        vote, wanted = self.votes.setdefault(key, Vote(key, now)), array("Q", [key]).tobytes()
        # All that came before agreed, or the vote would have begun then.
        vote.hosts[first] = {
            host: None for host, sent in self._sent.items() if any(wanted in keys.tobytes() for keys in sent)
        }
