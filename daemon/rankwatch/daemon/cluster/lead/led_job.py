"""A whole job as its lead sees it: what the hosts send, and what they are told.

The checks run on the details of the ranks that the lead examines, which in a job within its budget are all.
In a larger one, each host sends digests of round ranges of operations and, in a stall, what its ranks wait
in. From those the `Screen` chooses: the ranks at the ends of the waits, their neighbours, two of each class
that waits alike, hosts from each side of a digest that differs, and a sample. A rank is named only if it, or
its class, was examined. Hosts' clocks are related to the lead's only by when their messages arrive.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

from rankwatch.daemon.cluster.lead.comparison import Comparer
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.publisher import Publisher
from rankwatch.daemon.cluster.lead.screen import Screen
from rankwatch.daemon.cluster.lead.state import LeadState, LeadStateMachine
from rankwatch.daemon.cluster.member.reporter import (
    MAX_HISTORIES_IN_ORDERS,
    MAX_INCIDENTS_IN_ORDERS,
    connecting_seconds,
)
from rankwatch.daemon.cluster.status import Alarm, HostStatus
from rankwatch.daemon.sources.decoding import placement_from, short
from rankwatch.daemon.sources.peers.channels import Channels
from rankwatch.daemon.sources.peers.reader import DetailReader, forget_tracks, read_hardware
from rankwatch.daemon.sources.peers.timings import read_timings
from rankwatch.daemon.sources.validation import MAX_RANKS, MAX_RIVALS, Refusal, require, require_ranks, within
from rankwatch.diagnosis.model.snapshot import NEVER, SILENT_AFTER, Channel, Job, Placement, Rank, Track
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.owner_pb2 import Owner

MAX_CHANNELS_PER_HOST = 65_536
MAX_UNREAD_BYTES = 1024 * 1024  # of one host
MAX_SILENCES = 16
MAX_TRACE_BYTES = 8 * 1024 * 1024
# Charging waits to ranks needs all hosts' channels, which a lead does not hold for a larger job.
MAX_TIMED_RANKS = 16_384
# How long hosts get to find a lead that has just started.
ASSEMBLY_SECONDS = 4.0
# Operations after the oldest unfinished one that the details hold, and so can be compared.
COMPARED_IN_DETAILS = 4

# What the lead takes in each second, shared among the examined hosts, or among all.
_SUMMARIES_PER_SECOND = 600
HEARTBEATS_PER_SECOND = 3_200
_TIMINGS_PER_SECOND = 4_000
_MAX_TIMINGS_PER_HOST = 500
_SHORTEST_INTERVAL = 0.1
_SHORTEST_HEARTBEAT = 2.0
# A first message that was held up makes its clock look this much later than it is, or more.
_CLOCK_CORRECTION_SECONDS = 0.2
_NO_STRAGGLERS = "the job is too large for waits to be charged to ranks, so it has no stragglers"


class LedJob:
    def __init__(self, told: peer.Introduction, lead: str, now: float) -> None:
        self.id = self.incident_key = told.run
        self.name, self.launch, self.lead = short(told.job), "", lead
        self.owner = Owner()
        self.job = Job(told.world_size, told.stall_after_seconds, now, compare_limit=COMPARED_IN_DETAILS)
        self.job.is_helper, self.job.idle_after = told.helper, told.idle_after_seconds or None
        self.attribution = WaitAttribution(told.stall_after_seconds)
        self.hosts: dict[str, Host] = {}
        self.examined: dict[str, Host] = {}
        self.watched_ranks = 0
        self.changes = 0  # of the details, or of whom they stand for
        self.focuses: dict[Channel, int] = {}
        self.machine = LeadStateMachine(self.job, self.examined)
        self.publisher = Publisher(self.hosts)
        self._channels = Channels(self.job)
        self._owners: dict[int, Host] = {}
        self._placements: dict[int, Placement] = {}
        self._rivals: dict[int, list[Placement]] = defaultdict(list)
        self.screen = Screen(self.job, self.hosts, self._owners, self._channels.is_member)
        self.comparer = Comparer(self.screen.takes_all)
        self.comparisons = self.comparer.comparisons
        self._is_timed = told.world_size <= MAX_TIMED_RANKS
        self._epochs = itertools.count(1)
        # A large job's first host must not be told to be silent for long, while its ranks are still joining.
        self._most_ranks_on_a_host = 1 if self.screen.takes_all else 4
        self._counted_at = NEVER
        self._set_pace(now)

    def _set_pace(self, now: float) -> None:
        """From the first host on, so that those that come early leave the lead time to admit the rest."""
        takes_all, hosts = self.screen.takes_all, self.job.world_size // self._most_ranks_on_a_host
        hosts = self._expected_hosts = max(len(self.hosts), hosts if self._owners or not takes_all else 1)
        summarising = (hosts if takes_all else len(self.examined)) / _SUMMARIES_PER_SECOND
        # Admitting hosts takes as much time as hearing them.
        heartbeats = HEARTBEATS_PER_SECOND / (1 if self.has_all_hosts(now) else 2)
        # Between the summaries of a host that is examined, and of one that is not.
        self.interval = max(summarising, _SHORTEST_INTERVAL)
        self.heartbeat = 0.0 if takes_all else max(hosts / heartbeats, _SHORTEST_HEARTBEAT)
        self.job.silent_after = SILENT_AFTER + 2 * summarising + self.heartbeat

    def connect(self, told: peer.Introduction, is_own: bool, now: float) -> Host:
        require(told.world_size == self.job.world_size, "the world size is not that of the job")
        member = short(told.member)
        if earlier := self.hosts.get(member):
            self._note_silence(earlier, now)
            self._forget(earlier)
        within(len(self.hosts) + 1, 2 * self.job.world_size, "hosts in a job")
        host = self.hosts[member] = Host(member, is_own, now)
        host.incidents = {} if is_own else dict(self.publisher.latest)
        host.timings_known_until = earlier.heard_at if earlier else NEVER
        self.machine.resume()
        if self.screen.takes_all:
            self.examined[member], host.epoch = host, self._next_epoch()
        if is_own:
            self.launch = short(told.launch)
        return host

    def ask_anew(self, focuses: dict[Channel, int]) -> None:
        """For all details, or for none, as the state has it."""
        self.focuses = focuses
        for host in self.examined.values():
            host.epoch = self._next_epoch()
            if host.epoch:
                host.ask_for_summary()

    def has_all_hosts(self, now: float) -> bool:
        """Or they have had the time to come."""
        patience = ASSEMBLY_SECONDS + 2 * connecting_seconds(self.job.world_size)
        return len(self._owners) == self.job.world_size or now - self.job.first_heard_at >= patience

    def review(self, now: float) -> None:
        """Counts the hosts that are heard, and examines the ranks that the screen wants."""
        self._set_pace(now)
        if now - self._counted_at >= self.heartbeat / 2:
            self._counted_at, patience = now, self.job.silent_after + 2 * self.heartbeat
            silent = {h for h in self.hosts.values() if not (h.is_live(now, patience) or h.status.has_ended)}
            self.screen.note_silent(silent, now)
            self.watched_ranks = sum(len(h.all_ranks) for h in self.hosts.values() if h not in silent)
        if self.screen.advance(self.heartbeat, now):
            self._examine_only(set(self.screen.wanted(self._channels_of)) & self._owners.keys(), now)

    def take(self, host: Host, summary: peer.Summary, now: float) -> None:
        """Raises Refusal."""
        require(math.isfinite(summary.sent_at), "a summary needs the time at which it was sent")
        offset = now - summary.sent_at
        if offset < host.offset - _CLOCK_CORRECTION_SECONDS and host.detailed_epoch and host.epoch:
            host.epoch = next(self._epochs)
        host.offset = min(host.offset, offset)
        self._note_silence(host, now)
        host.heard_at, host.status = now, HostStatus(Alarm(min(summary.alarm, Alarm.FAULT)), summary.done)
        for told in summary.placements:
            self._place(host, told.rank, placement_from(told), now)
        if summary.channels or summary.retired_channels:
            unread = peer.Summary(channels=summary.channels, retired_channels=summary.retired_channels)
            host.unread.append(unread.SerializeToString())
        if self._is_timed or host.member in self.examined:
            self._read_channels(host)
        within(sum(map(len, host.unread)), MAX_UNREAD_BYTES, "bytes of definitions of one host")
        self.screen.take(host, summary, now)
        if host.member in self.examined:
            self._take_positions(host, summary, now)
            self._take_details(host, summary)
            self._take_ranks(host, summary)
        if self._is_timed and summary.timings.ranks and not host.rivals:
            collector, known_until = self.attribution.collector, host.timings_known_until
            read_timings(summary.timings, host.channels, host.all_ranks, collector, now, known_until)

    def orders(self, host: Host, now: float) -> peer.SummarizeResponse | None:
        """None while there is nothing to say. The host must still hear that its lead is alive."""
        ended, is_examined = self.machine.state is LeadState.ENDED, host.member in self.examined
        news = host.urgent or host.inspect or host.incidents or host.stacks or host.ranges or ended
        is_due = now - host.ordered_at >= max(self.job.stall_after / 4, 0 if is_examined else self.heartbeat)
        if not (news or is_due or (host.attempt and is_examined)):
            return None
        timings = min(_TIMINGS_PER_SECOND // self._expected_hosts + 1, _MAX_TIMINGS_PER_HOST)
        orders = peer.SummarizeResponse(
            interval_seconds=self.interval if is_examined else self.heartbeat,
            heartbeat_seconds=self.heartbeat,
            screened_out=not is_examined,
            urgent=host.urgent,
            epoch=host.epoch,
            inspect=host.inspect,
            timings_per_second=timings if self._is_timed else 0,
            watched_ranks=self.watched_ranks,
            lead=self.lead,
            blind_spots=[*([] if self._is_timed else [_NO_STRAGGLERS]), *self.screen.blind_spots],
            stacks=host.stacks,
            attempt=host.attempt,
            incidents=[host.incidents.pop(key) for key in list(host.incidents)[:MAX_INCIDENTS_IN_ORDERS]],
            finished=ended and not host.incidents,
        )
        for number, channel_id, before in host.histories:
            orders.histories.add(rank=number, channel=channel_id, before=before)
        if host.ranges:
            after, until, parts = zip(*host.ranges.values(), strict=True)
            asked = peer.Ranges(channels=host.ranges, after=after, until=until, parts=parts)
            orders.round = self.comparer.round
            orders.ranges.CopyFrom(asked)
        for channel, sequence in self.focuses.items():
            if channel in host.ids:
                orders.focuses.add(channel=host.ids[channel], sequence=sequence)
        for number in host.all_ranks & self.attribution.waited.keys():
            orders.ranks.append(number)
            orders.waited_seconds.append(self.attribution.waited[number])
            orders.caused_wait_seconds.append(self.attribution.caused(number))
        host.urgent, host.ranges, host.inspect, host.ordered_at = False, {}, [], now
        host.histories, host.stacks, host.attempt = [], b"", b""
        return orders

    def can_inspect(self, number: int) -> bool:
        host, rank = self._owners.get(number), self.job.ranks.get(number)
        return bool(host and host.connected and rank and rank.heard_until < math.inf)

    def ask_for_stacks(self, number: int) -> None:
        self._owners[number].inspect.append(number)
        self._owners[number].wake()

    def ask_for_history(self, track: Track, before: int) -> None:
        host = self._owners.get(track.rank.number)
        if host and track.channel in host.ids and len(host.histories) < MAX_HISTORIES_IN_ORDERS:
            host.histories.append((int(track.rank.number), host.ids[track.channel], before))
            host.ask_for_summary()

    def _forget(self, host: Host) -> None:
        del self.hosts[host.member]
        self.examined.pop(host.member, None)
        self.comparer.forget(host, host.channels)
        self.screen.forget(host)
        host.disconnect()

    def _next_epoch(self) -> int:
        return next(self._epochs) if self.machine.state.wants_details else 0

    def _note_silence(self, host: Host, now: float) -> None:
        """Those that overlap count as one."""
        since, silences = host.heard_at, self.job.silences
        if now - since > self.job.silent_after and host.member in self.examined:
            while silences and silences[-1][1] >= since:
                since = min(since, silences.pop()[0])
            silences.append((since, now))
            del silences[:-MAX_SILENCES]

    def _place(self, host: Host, number: int, placement: Placement, now: float) -> None:
        require_ranks([number], self.job.world_size, "a placement")
        within(len(host.all_ranks | host.rivals | {number}), MAX_RANKS, "ranks on one host")
        owner = self._owners.get(number)
        if number in host.rivals:
            return
        if owner and owner is not host:
            if self._is_rival(owner, number, placement, now):
                host.rivals.add(number)
                return
            owner.all_ranks.discard(number)
            owner.ranks.discard(number)
            if not owner.all_ranks and not owner.connected and self.hosts.get(owner.member) is owner:
                self._forget(owner)
        if owner is not host:
            self.screen.note_change(now)
        self._owners[number], self._placements[number] = host, placement
        host.all_ranks.add(number)
        if len(host.all_ranks) > self._most_ranks_on_a_host or len(self._owners) == 1:
            self._most_ranks_on_a_host = max(self._most_ranks_on_a_host, len(host.all_ranks))
            self._set_pace(now)
        if self.screen.takes_all or number in self.job.ranks:
            self._examine(number, now).placement = placement

    def _is_rival(self, owner: Host, number: int, placement: Placement, now: float) -> bool:
        """Another process, on a host that is still reporting, has that rank. If so, it is noted."""
        known = self._placements[number]
        is_there = owner.is_live(now, self.job.silent_after) and not owner.status.has_ended
        if not is_there or (placement.host, placement.pid) == (known.host, known.pid):
            return False
        if len(self._rivals[number]) < MAX_RIVALS:
            self._rivals[number].append(placement)
            if rank := self.job.ranks.get(number):
                rank.rivals.append(placement)
        return True

    def _examine_only(self, wanted: set[int], now: float) -> None:
        self.changes += 1
        for number in self.job.ranks.keys() - wanted:
            forget_tracks(self.job.ranks.pop(number))
            self._owners[number].ranks.discard(number)
        for number in sorted(wanted - self.job.ranks.keys()):
            self._examine(number, now)
        for host in [host for host in self.examined.values() if not host.ranks]:
            del self.examined[host.member]
            host.epoch, host.ranges, host.disagreements, host.operations = 0, {}, {}, b""
            self.comparer.forget(host, host.channels)
            host.ask_for_summary()

    def _examine(self, number: int, now: float) -> Rank:
        host = self._owners[number]
        if number not in self.job.ranks:
            self.job.ranks[number] = Rank(number, self._placements[number], joined_at=now)
        if number not in host.ranks and not self.screen.takes_all:
            if host in self.screen.silent or not host.connected:
                self.job.ranks[number].heard_until = host.heard_at
            elif host.member not in self.examined:
                host.heard_at = now  # it gets time to answer
            if self.hosts.get(host.member) is host:
                self.examined[host.member], host.epoch = host, self._next_epoch()
                host.ask_for_summary()
        host.ranks.add(number)
        return self.job.ranks[number]

    def _channels_of(self, host: Host) -> list[Channel]:
        try:
            self._read_channels(host)
        except Refusal:  # it then counts as silent
            host.disconnect()
        return host.channels

    def _read_channels(self, host: Host) -> None:
        while host.unread:
            told = peer.Summary.FromString(host.unread.pop(0))
            within(len(host.channels) + len(told.channels), MAX_CHANNELS_PER_HOST, "channels on one host")
            for definition in told.channels:
                require(definition.id == len(host.channels), "channels must be defined in order")
                host.channels.append(self._channels.define(definition, host.member))
                host.ids[host.channels[-1]] = definition.id
            retired = [_channel(host, number) for number in told.retired_channels]
            for channel in retired:
                host.ranges.pop(host.ids.pop(channel, -1), None)
            self.comparer.forget(host, retired)
            if retired and (gone := self._channels.retire(retired, host.member)):
                self.comparer.remove(gone)
                self.attribution.forget(gone)

    def _take_positions(self, host: Host, summary: peer.Summary, now: float) -> None:
        moved = zip(summary.moved_channels, summary.moved_members, summary.moved_sequences, strict=False)
        for number, members, sequence in moved:
            require((channel := _channel(host, number)) in host.ids, "a channel that was retired has moved")
            self.comparer.move(host, channel, members, sequence, now)
        self.comparer.take(host, summary)
        host.disagreements = {_channel(host, each.channel): each.sequence for each in summary.disagreements}

    def _take_details(self, host: Host, summary: peer.Summary) -> None:
        if summary.details or summary.histories:
            self.changes += 1
            reader = DetailReader(self.job, self._channels, host.channels, summary, host.offset)
            for detail in summary.details:
                if rank := self._examined_rank(host, detail.rank):
                    reader.read(rank, detail)
                    rank.rivals += self._rivals.get(rank.number, ())
            for history in summary.histories[:MAX_HISTORIES_IN_ORDERS]:
                if self._examined_rank(host, history.rank):
                    reader.read_history(history)
        host.detailed_epoch = summary.epoch

    def _take_ranks(self, host: Host, summary: peer.Summary) -> None:
        for told in summary.hardware:
            if rank := self._examined_rank(host, told.rank):
                read_hardware(rank, told.fields, host.offset)
        # Its share of the job's, with room for long names.
        if 0 < len(summary.operations) <= MAX_TRACE_BYTES * len(host.ranks) / self.job.world_size + 2_048:
            host.operations = summary.operations
        for number, heard, polled in zip(summary.ranks, summary.heard_until, summary.polled_at, strict=False):
            require(heard == heard and polled == polled, "a time is not a number")
            if rank := self._examined_rank(host, number):
                # A rank's end is believed only together with its last details.
                known = heard if summary.epoch else min(heard, summary.sent_at)
                rank.heard_until, rank.polled_at = known + host.offset, polled + host.offset

    def _examined_rank(self, host: Host, number: int) -> Rank | None:
        if number in host.ranks:
            return self.job.ranks[number]
        is_there = number in host.all_ranks or number in host.rivals
        require(is_there, "a summary speaks of a rank that is not on its host")
        return None


def _channel(host: Host, number: int) -> Channel:
    require(number < len(host.channels), "a summary names an undefined channel")
    return host.channels[number]
