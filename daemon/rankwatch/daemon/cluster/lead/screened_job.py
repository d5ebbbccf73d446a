"""A job too large for its lead to hold all ranks' details.

Every host says only what its ranks wait in, and gives digests at round numbers. From those the lead chooses
a few hundred ranks, whose hosts then report as those of a small job do. The checks run on these alone.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from rankwatch.daemon.cluster.keys import SEQUENCE_BITS, channel_key, point_key
from rankwatch.daemon.cluster.lead.cuts import Cuts, Vote
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.cluster.lead.state import LeadState, LeadStateMachine
from rankwatch.daemon.cluster.lead.wait_map import Choice, Sliced, WaitMap
from rankwatch.daemon.cluster.member.reporter import MAX_INCIDENTS_IN_ORDERS
from rankwatch.daemon.cluster.member.screening import MAX_CUTS, VOTE_LAG
from rankwatch.daemon.cluster.status import HostStatus
from rankwatch.daemon.sources.peers.reader import forget_tracks
from rankwatch.daemon.sources.relay.definitions import placement_from
from rankwatch.daemon.sources.relay.runs import MAX_RANKS
from rankwatch.daemon.sources.validation import Refusal, require, require_ranks, within
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, Placement, Rank, Sample
from rankwatch.present.text import name_ranks
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_DEFINITION_BYTES = 1024 * 1024  # of a host that is not examined
MAX_WAITS_BYTES = 64 * 1024
# Always examined, so that what only details show of a whole job is seen: that it is idle, or cancelled.
SAMPLED_HOSTS = 16
MAX_SIDES_EXAMINED, HOSTS_EXAMINED_PER_SIDE = 16, 2
_HEARTBEATS_PER_SECOND = 1_024
_CHANGES_PER_SECOND = 4_096
_EXAMINED_INTERVAL = 0.5
_SHORTEST_INTERVAL = 2.0
_EXAMINED_SILENT_AFTER = 6.0
_CALM_SECONDS = 0.3
_SLICE_SECONDS = 0.1
_COUNT_SECONDS = 2.0
_NO_STRAGGLERS = "the job is too large for waits to be charged to ranks, so it has no stragglers"


@dataclass(eq=False, slots=True)
class _Screened:
    """What is kept of every host."""

    ranks: tuple[int, ...] = ()
    definitions: list[bytes] = field(default_factory=list)  # summaries that have not been read yet
    placements: dict[int, Placement] | None = None  # once they have
    waits: bytes = b""


class ScreenedJob(LedJob):
    def __init__(self, told: peer.Introduction, lead: str, now: float) -> None:
        super().__init__(told, lead, now)
        self.examined = {}
        self.machine = LeadStateMachine(self.job, self.examined)
        self.is_huge, self.job.followers = False, {}  # its examined part is not
        self._screened: dict[Host, _Screened] = {}
        self._hosts_by_rank: list[Host | None] = [None] * told.world_size
        self._cuts = Cuts()
        self._choice = Choice()
        self._choosing: Sliced[Choice] | None = None
        self._silent: set[Host] = set()
        self._untraced: list[str] = []
        self._changed_at = self._counted_at = self._rest_until = NEVER
        self._changed_since: float | None = None  # and not yet taken into a choice
        self._unsettled_since: float | None = None
        self._votes_changed = False

    @property
    def interval(self) -> float:
        return max(len(self.examined) / _HEARTBEATS_PER_SECOND * 2, _EXAMINED_INTERVAL)

    @property
    def heartbeat(self) -> float:
        return max(self._all_hosts / _HEARTBEATS_PER_SECOND, _SHORTEST_INTERVAL)

    @property
    def _all_hosts(self) -> int:
        return max(len(self.hosts), self.job.world_size // max(self._most_ranks_on_a_host, 4))

    @property
    def _spread(self) -> float:
        return max(self._all_hosts / _CHANGES_PER_SECOND, _CALM_SECONDS)

    def connect(self, told: peer.Introduction, is_own: bool, now: float) -> Host:
        host = super().connect(told, is_own, now)
        host.epoch, self._screened[host] = 0, _Screened()
        return host

    def take(self, host: Host, summary: peer.Summary, now: float) -> None:
        screened = self._screened[host]
        require(math.isfinite(summary.sent_at), "a summary needs the time at which it was sent")
        if summary.placements or summary.channels or summary.retired_channels:
            self._keep_definitions(host, screened, summary, now)
        if summary.HasField("waits"):
            within(len(summary.waits), MAX_WAITS_BYTES, "bytes in a host's waits")
            screened.waits = summary.waits
            self._note_change(now)
        if keys := summary.cut_keys[:MAX_CUTS]:
            require(len(summary.cut_digests) == len(keys), "the columns of the cuts differ in length")
            self._votes_changed |= self._cuts.take(host, keys, summary.cut_digests[:], now)
        if self.examined.get(host.member) is host:
            self._read_definitions(host, screened, now)
            for name in ("placements", "channels", "retired_channels", "timings"):
                summary.ClearField(name)
            super().take(host, summary, now)
        else:
            host.offset, host.heard_at = min(host.offset, now - summary.sent_at), now
            host.status = HostStatus(has_ended=summary.done)

    def orders(self, host: Host, now: float) -> peer.SummarizeResponse | None:
        if self.examined.get(host.member) is host:
            orders = super().orders(host, now)
        else:
            orders = self._heartbeat_orders(host, now)
        if orders:
            orders.screening_seconds, orders.cut_seconds = self._spread, self.heartbeat
            orders.examined = self.examined.get(host.member) is host
        return orders

    def count_watched(self, live: set[Host], now: float) -> None:
        if now - self._counted_at < _COUNT_SECONDS:
            return
        self._counted_at, patience = now, 2 * self.heartbeat + _EXAMINED_SILENT_AFTER
        silent = {
            host for host in self.hosts.values() if not (host.is_live(now, patience) or host.status.has_ended)
        }
        if silent != self._silent:
            self._silent = silent
            self._note_change(now)
        self.watched_ranks = sum(
            len(each.ranks) for host, each in self._screened.items() if host not in silent
        )
        self.blind_spots = [_NO_STRAGGLERS, *self._untraced]
        for vote in self._cuts.age(self.heartbeat, now):
            self._votes_changed = True
            if not vote.has_been_traced:
                self._untraced = [self._not_traced(vote)]

    def screen(self, now: float) -> None:
        since, began = self._changed_since, time.process_time()
        is_due = since is not None and (
            now - self._changed_at >= _CALM_SECONDS or now - since >= 1.25 * self._spread
        )
        if self._choosing is None and is_due and now >= self._rest_until:
            self._changed_since, self._choosing = None, self._choose()
        try:
            while self._choosing and time.process_time() - began < _SLICE_SECONDS:
                next(self._choosing)
        except StopIteration as chosen:
            self._choice, self._choosing, self._votes_changed = chosen.value, None, True
            self._rest_until = now + self._spread / 4
        if self._votes_changed:
            self._votes_changed = False
            self._examine(self._wanted(), now)
        if self._changed_since is None and self._choosing is None:
            self._unsettled_since = None

    def is_ready(self, now: float) -> bool:
        """Also brings the samples up to date. Waits that keep changing hold a verdict back only so long."""
        if self._unsettled_since is not None and now - self._unsettled_since < 2 * self._spread + 1:
            return False
        if self.watched_ranks < self.job.world_size and now - self.job.first_heard_at < 2 * self.heartbeat:
            return False
        if not self.machine.state.wants_details:
            return True
        self.job.followers, self.job.vote_lag = self._choice.followers, VOTE_LAG * self.heartbeat
        for channel in {track.channel for rank in self.job.ranks.values() for track in rank.tracks}:
            channel.sample = self._sample(channel)
        decided = [self._count_votes(vote, now) for vote in self._cuts.votes.values()]
        return all(decided)

    def _forget(self, host: Host) -> None:
        super()._forget(host)
        self._cuts.forget(host)
        for number in self._screened.pop(host).ranks:
            if self._hosts_by_rank[number] is host:
                self._hosts_by_rank[number] = None
        self.examined.pop(host.member, None)

    def _note_change(self, now: float) -> None:
        self._changed_at = now
        self._changed_since = now if self._changed_since is None else self._changed_since
        self._unsettled_since = now if self._unsettled_since is None else self._unsettled_since

    def _keep_definitions(self, host: Host, screened: _Screened, summary: peer.Summary, now: float) -> None:
        kept = peer.Summary(
            placements=summary.placements,
            channels=summary.channels,
            retired_channels=summary.retired_channels,
        )
        screened.definitions.append(kept.SerializeToString())
        within(sum(map(len, screened.definitions)), MAX_DEFINITION_BYTES, "bytes of definitions of one host")
        if new := [each.rank for each in summary.placements if each.rank not in screened.ranks]:
            require_ranks(new, self.job.world_size, "a placement")
            screened.ranks = tuple({*screened.ranks, *new})
            within(len(screened.ranks), MAX_RANKS, "ranks on one host")
            self._most_ranks_on_a_host = max(self._most_ranks_on_a_host, len(screened.ranks))
            for number in new:
                self._hosts_by_rank[number] = host
            self._note_change(now)

    def _read_definitions(self, host: Host, screened: _Screened, now: float) -> None:
        screened.placements = screened.placements or {}
        while screened.definitions:
            told = peer.Summary.FromString(screened.definitions.pop(0))
            screened.placements |= {each.rank: placement_from(each) for each in told.placements}
            self._take_definitions(host, peer.Summary(channels=told.channels), now)
            self._retire(host, [self._channel(host, number) for number in told.retired_channels])
            for number in host.ranks:
                self.job.ranks[number].placement = screened.placements[number]
        host.rivals = set(screened.ranks) - host.ranks  # whose details are passed over
        self.job.silent_after = _EXAMINED_SILENT_AFTER

    def _heartbeat_orders(self, host: Host, now: float) -> peer.SummarizeResponse | None:
        """As few as may be, since each costs what a summary does."""
        ended, interval = self.machine.state is LeadState.ENDED, self.heartbeat
        if now - host.ordered_at < interval * 0.75 and not (
            host.urgent or host.stacks or host.incidents or ended
        ):
            return None
        orders = peer.SummarizeResponse(
            interval_seconds=interval,
            watched_ranks=self.watched_ranks,
            lead=self.lead,
            blind_spots=self.blind_spots,
            stacks=host.stacks,
            attempt=host.attempt,
            incidents=[host.incidents.pop(key) for key in list(host.incidents)[:MAX_INCIDENTS_IN_ORDERS]],
        )
        orders.finished = ended and not host.incidents
        host.urgent, host.stacks, host.attempt, host.ordered_at = False, b"", b"", now
        return orders

    def _choose(self) -> Sliced[Choice]:
        wait_map = WaitMap(self.job.world_size)
        for index, (host, screened) in enumerate(list(self._screened.items())):
            if host in self._silent:
                wait_map.add_unusual((host.heard_at, number) for number in screened.ranks)
            elif screened.waits:
                try:
                    wait_map.add(peer.Waits.FromString(screened.waits), screened.ranks, host.offset)
                except DecodeError:
                    screened.waits = b""
            if index % 256 == 0:
                yield
        return (yield from wait_map.choose())

    def _wanted(self) -> dict[Host, set[int]]:
        stride, choice = max(self.job.world_size // SAMPLED_HOSTS, 1), self._choice
        sampled = {*filter(None, self._hosts_by_rank[::stride])}
        hosts = [host for vote in self._cuts.votes.values() for host in _of_each_side(vote)]
        # What a rank waits for may not be examined, which is why those that wait are left out.
        ranks = [n for host in sampled for n in self._screened[host].ranks if n not in choice.waiting]
        ranks += (number for host in hosts if host in self._screened for number in self._screened[host].ranks)
        wanted: dict[Host, set[int]] = {}
        for number in (*choice.ranks, *ranks):
            if host := self._hosts_by_rank[number]:
                wanted.setdefault(host, set()).add(number)
        return wanted

    def _examine(self, wanted: dict[Host, set[int]], now: float) -> None:
        for number in [n for n, host in self._owners.items() if n not in wanted.get(host, ())]:
            forget_tracks(self.job.ranks.pop(number))
            self._owners.pop(number).ranks.discard(number)
            self.details_received += 1
        for host in [host for host in self.examined.values() if host not in wanted]:
            del self.examined[host.member]
            host.epoch, host.ranges, host.disagreements, host.operations = 0, {}, {}, b""
            self._stop_comparing(host)
            host.ask_for_summary()
        for host, numbers in wanted.items():
            try:
                self._examine_ranks(host, numbers - host.ranks, now)
            except Refusal:  # its definitions are malformed, so it counts as silent
                host.connected = False
                host.wake()

    def _examine_ranks(self, host: Host, new: set[int], now: float) -> None:
        screened = self._screened[host]
        self._read_definitions(host, screened, now)
        if not new or not screened.placements:
            return
        is_silent = host in self._silent or not host.connected
        for number in new:
            rank = self.job.ranks[number] = Rank(number, screened.placements[number], joined_at=now)
            rank.heard_until = host.heard_at if is_silent else NEVER
            self._owners[number] = host
        host.ranks |= new
        host.rivals -= new
        if host.member not in self.examined and not is_silent:
            host.heard_at = now  # it gets time to answer
        self.examined[host.member], host.epoch = host, self._next_epoch()
        host.ask_for_summary()

    def _sample(self, channel: Channel) -> Sample:
        choice, pending = self._choice, {n for track in channel.tracks.values() for n in track.pending}
        waiters = {sequence: choice.waiters.get(point_key(channel, sequence), ()) for sequence in pending}
        return Sample(
            self._examined_members(channel), dict(self._alike_waits(channel)), choice.waiting, waiters
        )

    def _examined_members(self, channel: Channel) -> tuple[int, ...]:
        """With the chosen ranks that no host has, which may be what the others wait for."""
        known = itertools.chain(self.job.ranks, (n for n in self._choice.ranks if not self._hosts_by_rank[n]))
        if len(channel.members) <= len(self.job.ranks):
            return tuple(n for n in channel.members if n in self.job.ranks or n in self._choice.ranks)
        return tuple(sorted(number for number in known if self._channels.is_member(channel, number)))

    def _alike_waits(self, channel: Channel) -> Iterator[tuple[tuple[int, int], tuple[int, ...]]]:
        leaders = {rank for rank, _ in self._choice.alike}
        for number in leaders & channel.tracks.keys():
            for sequence in channel.tracks[number].recent:
                if alike := self._choice.alike.get((number, point_key(channel, sequence))):
                    yield (number, sequence), alike

    def _count_votes(self, vote: Vote, now: float) -> bool:
        """False while hosts that have not passed the cut could change the majority."""
        differing = (each for each in self.focuses if channel_key(each) == vote.key >> SEQUENCE_BITS)
        if (channel := next(differing, None)) is None or channel.sample is None:
            return True
        vote.has_been_traced, sizes = True, []
        for hosts in vote.hosts.values():
            ranks = (n for host in hosts if host in self._screened for n in self._screened[host].ranks)
            members = [number for number in ranks if self._channels.is_member(channel, number)]
            sizes.append(len(members))
            if examined := [number for number in members if number in channel.tracks]:
                alike = tuple(number for number in members if number not in self.job.ranks)
                for key in [key for key in channel.sample.alike if key[0] in examined]:
                    del channel.sample.alike[key]
                channel.sample.alike[min(examined), self.focuses[channel]] = alike
        is_decided = 2 * max(sizes) > len(channel.members) or sum(sizes) >= len(channel.members)
        return is_decided or now - vote.began_at > 1.25 * self.heartbeat

    def _not_traced(self, vote: Vote) -> str:
        fewest = min(vote.hosts.values(), key=len)
        ranks = [number for host in fewest if host in self._screened for number in self._screened[host].ranks]
        return f"the hosts of {name_ranks(ranks)} differed from others, at an operation that is not known"


def _of_each_side(vote: Vote) -> Iterator[Host]:
    for hosts in itertools.islice(vote.hosts.values(), MAX_SIDES_EXAMINED):
        yield from itertools.islice(hosts, HOSTS_EXAMINED_PER_SIDE)
