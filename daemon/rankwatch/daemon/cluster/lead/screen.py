"""Chooses the ranks that a lead examines, within its budget, and has them stand for the rest."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from google.protobuf.message import DecodeError

from rankwatch.common import limits
from rankwatch.daemon.cluster.digests import channel_key, point_key
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.votes import Vote, Votes
from rankwatch.daemon.cluster.lead.wait_map import Choice, Sliced, WaitMap
from rankwatch.daemon.cluster.member.screening import MAX_DIGESTS, SPREAD, VOTE_LAG
from rankwatch.daemon.sources.validation import within
from rankwatch.diagnosis.checks.straggler import check_straggler
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, Job, Sample
from rankwatch.present.text import name_ranks
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_WAITS_BYTES = 64 * 1024
# Always examined, so that what only details show of a whole job is seen: that it is idle, or cancelled.
SAMPLED_HOSTS = 16
MAX_SIDES_EXAMINED, HOSTS_EXAMINED_PER_SIDE = 16, 2
MAX_STRAGGLERS_EXAMINED = 16
_CALM_SECONDS = 0.3
_SLICE_SECONDS = 0.2


class Screen:
    """While the budget covers the job, no host sends it anything, and it leaves nobody out."""

    def __init__(
        self,
        job: Job,
        hosts: Mapping[str, Host],
        owners: Mapping[int, Host],
        is_member: Callable[[Channel, int], bool],
    ) -> None:
        self.takes_all = job.world_size <= limits.MAX_EXAMINED_RANKS
        self.silent: set[Host] = set()
        self.blind_spots: list[str] = []
        self._job, self._hosts, self._owners, self._is_member = job, hosts, owners, is_member
        self._votes, self._choice = Votes(), Choice()
        self._choosing: Sliced[Choice] | None = None
        self._stragglers: list[int] = []
        self._changed_at = self._rest_until = NEVER
        self._changed_since: float | None = None  # and not yet taken into a choice
        self._unsettled_since: float | None = None
        self._has_news = False
        job.followers = None if self.takes_all else {}

    def take(self, host: Host, summary: peer.Summary, now: float) -> None:
        if summary.HasField("waits"):
            within(len(summary.waits), MAX_WAITS_BYTES, "bytes in a host's waits")
            host.waits = summary.waits
            self.note_change(now)
        if summary.HasField("round_digests"):
            within(len(summary.round_digests.keys), MAX_DIGESTS, "digests in a summary")
            self._has_news |= self._votes.take(host, summary.round_digests, now)

    def forget(self, host: Host) -> None:
        self._votes.forget(host)

    def note_change(self, now: float) -> None:
        if not self.takes_all:
            self._changed_at = now
            self._changed_since = self._changed_since or now
            self._unsettled_since = self._unsettled_since or now

    def note_silent(self, silent: set[Host], now: float) -> None:
        if silent != self.silent:
            self.silent = silent
            self.note_change(now)

    def advance(self, heartbeat: float, now: float) -> bool:
        """True if other ranks may be wanted now."""
        if self.takes_all:
            return False
        since, began, spread = self._changed_since, time.process_time(), SPREAD * heartbeat
        is_due = since and (now - self._changed_at >= _CALM_SECONDS or now - since >= 1.25 * spread)
        if self._choosing is None and is_due and now >= self._rest_until:
            self._changed_since, self._choosing = None, self._choose()
        try:
            while self._choosing and time.process_time() - began < _SLICE_SECONDS:
                next(self._choosing)
        except StopIteration as chosen:
            self._choice, self._choosing, self._has_news = chosen.value, None, True
            self._rest_until = now + spread / 4
        if self._changed_since is None and self._choosing is None:
            self._unsettled_since = None
        for vote in self._votes.age(heartbeat, now):
            self._has_news = True
            if not vote.has_been_traced:
                self.blind_spots = [_not_traced(vote)]
        if (late := check_straggler(self._job)) and late.culprits[0] not in self._stragglers:
            self._stragglers = [late.culprits[0], *self._stragglers][:MAX_STRAGGLERS_EXAMINED]
            self._has_news = True
        has_news, self._has_news = self._has_news, False
        return has_news

    def wanted(self, channels_of: Callable[[Host], Iterable[Channel]]) -> list[int]:
        """The most needed first."""
        ranks = list(self._choice.ranks)
        for key, vote in self._votes.open.items():
            for sides in vote.ranges.values():
                for hosts in itertools.islice(sides.values(), MAX_SIDES_EXAMINED):
                    ranks += _ranks_of(itertools.islice(hosts, HOSTS_EXAMINED_PER_SIDE))
            # Only all its members together show which two do not fit.
            for channel in channels_of(vote.unbalanced_at) if vote.unbalanced_at else ():
                if channel_key(channel) == key and len(channel.members) <= limits.MAX_EXAMINED_RANKS:
                    ranks[:0] = channel.members
        spaced = range(0, self._job.world_size, max(self._job.world_size // SAMPLED_HOSTS, 1))
        # What a rank waits for may not be examined, which is why those that wait are left out.
        others = *_ranks_of(filter(None, map(self._owners.get, spaced))), *self._stragglers
        ranks += (number for number in others if number not in self._choice.waiting)
        return list(dict.fromkeys(ranks))[: limits.MAX_EXAMINED_RANKS]

    def is_settled(self, heartbeat: float, now: float) -> bool:
        """Waits that keep changing hold a verdict back only so long."""
        return self._unsettled_since is None or now - self._unsettled_since >= 2 * SPREAD * heartbeat + 1

    def stand_in(self, heartbeat: float) -> None:
        """Tells the checks whom each examined rank stands for."""
        if not self.takes_all:
            self._job.followers, self._job.vote_lag = self._choice.followers, VOTE_LAG * heartbeat
            for channel in {track.channel for rank in self._job.ranks.values() for track in rank.tracks}:
                channel.sample = self._sample(channel)

    def count_votes(self, focuses: Mapping[Channel, int], now: float) -> bool:
        """Adds those who voted alike to that. False while a majority may still change."""
        is_decided = True
        for channel, sequence in focuses.items():
            if channel.sample and (vote := self._votes.open.get(channel_key(channel))):
                vote.has_been_traced = True
                has_majority = self._count(vote, channel, channel.sample, sequence)
                is_decided &= has_majority or now - vote.began_at > self._job.vote_lag
        return is_decided

    def _choose(self) -> Sliced[Choice]:
        wait_map = WaitMap(self._job.world_size)
        for index, host in enumerate(list(self._hosts.values())):
            if host in self.silent:
                wait_map.add_unusual((host.heard_at, number) for number in host.all_ranks)
            elif host.waits:
                with contextlib.suppress(DecodeError):
                    wait_map.add(peer.Waits.FromString(host.waits), host.all_ranks, host.offset)
            if index % 256 == 0:
                yield
        return (yield from wait_map.choose())

    def _sample(self, channel: Channel) -> Sample:
        choice, ranks, tracks = self._choice, self._job.ranks, channel.tracks
        # The chosen ranks that no host has may be what the others wait for.
        members: Iterable[int] = channel.members
        if len(channel.members) > len(ranks):
            members = sorted(n for n in {*ranks, *choice.ranks} if self._is_member(channel, n))
        pending = {sequence for track in tracks.values() for sequence in track.pending}
        leaders = tracks.keys() & {rank for rank, _ in choice.alike}
        return Sample(
            tuple(n for n in members if n in ranks or (n in choice.ranks and n not in self._owners)),
            {
                (number, sequence): alike
                for number in leaders
                for sequence in tracks[number].recent
                if (alike := choice.alike.get((number, point_key(channel, sequence))))
            },
            choice.waiting,
            {sequence: choice.waiters.get(point_key(channel, sequence), ()) for sequence in pending},
        )

    def _count(self, vote: Vote, channel: Channel, sample: Sample, sequence: int) -> bool:
        """False while the hosts that have not voted could change the majority."""
        sides = max(vote.sides_at(sequence), key=lambda each: sum(map(len, each.values())), default=None)
        sizes = []
        for hosts in sides.values() if sides else ():
            members = [number for number in _ranks_of(hosts) if self._is_member(channel, number)]
            sizes.append(len(members))
            if examined := [number for number in members if number in channel.tracks]:
                for key in [key for key in sample.alike if key[0] in examined]:
                    del sample.alike[key]
                sample.alike[min(examined), sequence] = tuple(n for n in members if n not in self._job.ranks)
        return not sizes or 2 * max(sizes) > len(channel.members) or sum(sizes) >= len(channel.members)


def _ranks_of(hosts: Iterable[Host]) -> Iterator[int]:
    return (number for host in hosts for number in host.all_ranks)


def _not_traced(vote: Vote) -> str:
    sides = [hosts for each in vote.ranges.values() for hosts in each.values() if hosts]
    if sides:
        ranks = sorted(_ranks_of(sorted(sides, key=len)[0]))
        return f"the hosts of {name_ranks(ranks)} differed from others, at an operation that is not known"
    return "what some ranks sent did not fit what others expected, at an operation that is not known"
