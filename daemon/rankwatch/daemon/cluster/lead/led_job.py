"""A whole job as its lead sees it: what the hosts send, and what they are told."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

from rankwatch.daemon.cluster import digests
from rankwatch.daemon.cluster.lead.comparison import Comparison
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.publisher import Publisher
from rankwatch.daemon.cluster.lead.state import LeadState, LeadStateMachine
from rankwatch.daemon.cluster.member.reporter import (
    MAX_HISTORIES_IN_ORDERS,
    MAX_INCIDENTS_IN_ORDERS,
    MAX_PARTS,
)
from rankwatch.daemon.cluster.status import HostStatus
from rankwatch.daemon.sources.peers.channels import Channels
from rankwatch.daemon.sources.peers.reader import DetailReader, read_hardware
from rankwatch.daemon.sources.peers.timings import read_timings
from rankwatch.daemon.sources.relay.definitions import placement_from, short
from rankwatch.daemon.sources.relay.feed import MAX_BLIND_SPOTS
from rankwatch.daemon.sources.relay.runs import MAX_RANKS, MAX_RIVALS
from rankwatch.daemon.sources.validation import require, require_ranks, within
from rankwatch.diagnosis.model import snapshot
from rankwatch.diagnosis.model.snapshot import SILENT_AFTER, Channel, Job, Rank, Track
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.present.wording.phrases import group_label
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.process_pb2 import Placement

MAX_CHANNELS_PER_HOST = 65_536
MAX_SILENCES = 16
# How long hosts get to find a lead that has just started.
ASSEMBLY_SECONDS = 4.0
MAX_TRACE_BYTES = 8 * 1024 * 1024
# Operations after the oldest unfinished one that the details hold, and so can be compared.
COMPARED_IN_DETAILS = 4

# What the lead takes in each second, shared among the hosts.
_SUMMARIES_PER_SECOND = 600
_POSITIONS_PER_SECOND = 5_000
MAX_RANKS_WITH_FULL_DETAILS = 2_048
_TIMINGS_PER_SECOND = 4_000
_MAX_TIMINGS_PER_HOST = 500
_SHORTEST_INTERVAL = 0.1
# A first message that was held up makes its clock look this much later than it is, or more.
_CLOCK_CORRECTION_SECONDS = 0.2


class LedJob:
    def __init__(self, told: peer.Introduction, lead: str, now: float) -> None:
        self.id = self.incident_key = told.run
        self.name, self.launch, self.lead = short(told.job), "", lead
        self.owner = Owner()
        self.job = Job(told.world_size, told.stall_after_seconds, now, compare_limit=COMPARED_IN_DETAILS)
        self.job.is_helper, self.job.idle_after = told.helper, told.idle_after_seconds or None
        self.is_huge = told.world_size > MAX_RANKS_WITH_FULL_DETAILS
        self.attribution = WaitAttribution(told.stall_after_seconds)
        self.hosts: dict[str, Host] = {}
        self.examined = self.hosts  # those whose ranks the checks look at
        self.comparisons: dict[Channel, Comparison] = {}
        self.unsettled: set[Comparison] = set()  # those that have moved, or that differ
        self.details_received = 0
        self._host_channels = 0
        self.focuses: dict[Channel, int] = {}
        self.machine = LeadStateMachine(self.job, self.hosts)
        self.blind_spots: list[str] = []
        self.watched_ranks = 0
        self.publisher = Publisher(self.hosts)
        self._channels = Channels(self.job)
        self._owners: dict[int, Host] = {}
        self._rivals: dict[int, list[snapshot.Placement]] = defaultdict(list)
        self._epochs = itertools.count(1)
        self._most_ranks_on_a_host = 1

    @property
    def heartbeat(self) -> float:
        """The longest that a host takes between summaries."""
        return self.interval

    @property
    def expected_hosts(self) -> int:
        """From the first host on, so that those that come early leave the lead time to admit the rest."""
        return max(len(self.hosts), self.job.world_size // self._most_ranks_on_a_host if self._owners else 1)

    @property
    def interval(self) -> float:
        return max(self.expected_hosts / _SUMMARIES_PER_SECOND, _SHORTEST_INTERVAL)

    def connect(self, told: peer.Introduction, is_own: bool, now: float) -> Host:
        require(told.world_size == self.job.world_size, "the world size is not that of the job")
        member = short(told.member)
        if earlier := self.hosts.pop(member, None):
            self._note_silence(earlier, now)
            earlier.connected = False
            earlier.wake()
            self._forget(earlier)
        within(len(self.hosts) + 1, 2 * self.job.world_size, "hosts in a job")
        host = self.hosts[member] = Host(
            member, is_own, now, incidents={} if is_own else dict(self.publisher.latest)
        )
        host.timings_known_until = earlier.heard_at if earlier else host.timings_known_until
        self.machine.resume()
        host.epoch, host.digest_version = self._next_epoch(), min(told.digest_version, digests.VERSION)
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

    def screen(self, now: float) -> None:
        """Chooses the ranks to examine, in a job that is too large for all to be."""

    def is_ready(self, now: float) -> bool:
        """For the checks."""
        return len(self.job.ranks) == self.job.world_size or now - self.job.first_heard_at >= ASSEMBLY_SECONDS

    def has_all_hosts(self, now: float) -> bool:
        """Or they have had the time to come."""
        patience = max(ASSEMBLY_SECONDS, 2 * self.heartbeat)
        return len(self.job.ranks) == self.job.world_size or now - self.job.first_heard_at >= patience

    def count_watched(self, live: set[Host], now: float) -> None:
        heard = (host for host in self.hosts.values() if host in live or host.status.has_ended)
        self.watched_ranks = sum(len(host.ranks) for host in heard)
        paused = (each.channel for each in self.unsettled if now < each.paused_until)
        self.blind_spots = sorted(set(map(_not_compared, paused)))[:MAX_BLIND_SPOTS]

    def take(self, host: Host, summary: peer.Summary, now: float) -> None:
        """Raises Refusal."""
        require(math.isfinite(summary.sent_at), "a summary needs the time at which it was sent")
        if (
            now - summary.sent_at < host.offset - _CLOCK_CORRECTION_SECONDS
            and host.detailed_epoch
            and self.machine.state.wants_details
        ):
            host.epoch = next(self._epochs)
        host.offset = min(host.offset, now - summary.sent_at)
        self._note_silence(host, now)
        host.heard_at, host.status = now, HostStatus.of(summary)
        if summary.placements or summary.channels:
            self._take_definitions(host, summary, now)
        if summary.retired_channels:
            self._retire(host, [self._channel(host, number) for number in summary.retired_channels])
        self._take_positions(host, summary, now)
        host.disagreements = {
            self._channel(host, each.channel): each.sequence for each in summary.disagreements
        }
        if summary.details or summary.histories:
            self._take_details(host, summary)
        host.detailed_epoch = summary.epoch
        self._take_hardware(host, summary)
        # Its share of the job's, with room for long names.
        if 0 < len(summary.operations) <= MAX_TRACE_BYTES * len(host.ranks) / self.job.world_size + 2_048:
            host.operations = summary.operations
        for number, heard, polled in zip(summary.ranks, summary.heard_until, summary.polled_at, strict=False):
            require(heard == heard and polled == polled, "a time is not a number")
            if number in host.rivals:
                continue
            rank = self._rank(host, number)
            # A rank's end is believed only together with its last details.
            known = heard if summary.epoch else min(heard, summary.sent_at)
            rank.heard_until, rank.polled_at = known + host.offset, polled + host.offset
        if summary.timings.ranks and not host.rivals:
            read_timings(
                summary.timings,
                host.channels,
                host.ranks,
                self.attribution.collector,
                now,
                host.timings_known_until,
            )

    def orders(self, host: Host, now: float) -> peer.SummarizeResponse | None:
        """None while there is nothing to say. The host must still hear that its lead is alive."""
        ended = self.machine.state is LeadState.ENDED
        news = (
            host.urgent
            or host.inspect
            or host.incidents
            or host.stacks
            or (host.attempt and not self.is_huge)
            or ended
            or (host.ranges and not self.is_huge)
        )
        if not news and now - host.ordered_at < self.job.stall_after / 4:
            return None
        orders = peer.SummarizeResponse(
            interval_seconds=self.interval,
            urgent=host.urgent,
            epoch=host.epoch,
            inspect=host.inspect,
            timings_per_second=min(_TIMINGS_PER_SECOND // self.expected_hosts + 1, _MAX_TIMINGS_PER_HOST),
            watched_ranks=self.watched_ranks,
            lead=self.lead,
            positions_seconds=self._host_channels / _POSITIONS_PER_SECOND,
            terse=self.is_huge,
            blind_spots=self.blind_spots,
            stacks=host.stacks,
            attempt=host.attempt,
        )
        for number, channel_id, before in host.histories:
            orders.histories.add(rank=number, channel=channel_id, before=before)
        if host.ranges:
            orders.stretches.channels.extend(host.ranges)
            after, until, parts, versions = zip(*host.ranges.values(), strict=True)
            orders.stretches.after.extend(after)
            orders.stretches.until.extend(until)
            orders.stretches.parts.extend(parts)
            orders.stretches.digest_versions.extend(versions)
        for channel, sequence in self.focuses.items():
            if channel in host.ids:
                orders.focuses.add(channel=host.ids[channel], sequence=sequence)
        for key in list(host.incidents)[:MAX_INCIDENTS_IN_ORDERS]:
            orders.incidents.append(host.incidents.pop(key))
        orders.finished = ended and not host.incidents
        ranks = [number for number in host.ranks if number in self.attribution.waited]
        orders.ranks.extend(ranks)
        orders.waited_seconds.extend(self.attribution.waited[number] for number in ranks)
        orders.caused_wait_seconds.extend(map(self.attribution.caused, ranks))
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
        self._host_channels -= len(host.ids)
        self._stop_comparing(host)

    def _stop_comparing(self, host: Host) -> None:
        for channel in host.channels:
            if channel in self.comparisons:
                self.comparisons[channel].forget(host)

    def _take_details(self, host: Host, summary: peer.Summary) -> None:
        self.details_received += 1
        reader = DetailReader(self.job, self._channels, host.channels, summary, host.offset)
        for detail in (each for each in summary.details if each.rank not in host.rivals):
            rank = self._rank(host, detail.rank)
            reader.read(rank, detail)
            rank.rivals += self._rivals.get(rank.number, ())
        for history in summary.histories[:MAX_HISTORIES_IN_ORDERS]:
            self._rank(host, history.rank)
            reader.read_history(history)

    def _take_hardware(self, host: Host, summary: peer.Summary) -> None:
        for told in (each for each in summary.hardware if each.rank not in host.rivals):
            read_hardware(self._rank(host, told.rank), told.fields, host.offset)

    def _is_rival(self, host: Host, told: Placement, now: float) -> bool:
        """Another process, on a host that is still reporting, has that rank."""
        owner, rank = self._owners.get(told.rank), self.job.ranks.get(told.rank)
        if not owner or not rank or owner is host or not owner.is_live(now, self.job.silent_after):
            return False
        placement = placement_from(told)
        if owner.status.has_ended or (placement.host, placement.pid) == (
            rank.placement.host,
            rank.placement.pid,
        ):
            return False
        if told.rank not in host.rivals and len(self._rivals[told.rank]) < MAX_RIVALS:
            self._rivals[told.rank].append(placement)
            rank.rivals.append(placement)
        within(len(host.rivals) + 1, MAX_RANKS, "ranks on one host")
        host.rivals.add(told.rank)
        return True

    def _next_epoch(self) -> int:
        return next(self._epochs) if self.machine.state.wants_details else 0

    def _retire(self, host: Host, channels: list[Channel]) -> None:
        for channel in channels:
            if (number := host.ids.pop(channel, None)) is not None:
                self._host_channels -= 1
                host.ranges.pop(number, None)
            if comparison := self.comparisons.get(channel):
                comparison.forget(host)
        gone = self._channels.retire(channels, host.member)
        self.unsettled -= {self.comparisons.pop(channel) for channel in gone if channel in self.comparisons}
        self.attribution.forget(gone)

    def _note_silence(self, host: Host, now: float) -> None:
        """Those that overlap count as one."""
        since, silences = host.heard_at, self.job.silences
        if now - since > self.job.silent_after:
            while silences and silences[-1][1] >= since:
                since = min(since, silences.pop()[0])
            silences.append((since, now))
            del silences[:-MAX_SILENCES]

    def _take_definitions(self, host: Host, summary: peer.Summary, now: float) -> None:
        for told in summary.placements:
            require_ranks([told.rank], self.job.world_size, "a placement")
            within(len(host.ranks | {told.rank}), MAX_RANKS, "ranks on one host")
            if told.rank in host.rivals or self._is_rival(host, told, now):
                continue
            if (owner := self._owners.get(told.rank)) and owner is not host:
                owner.ranks.discard(told.rank)
                if not owner.ranks and not owner.connected and self.hosts.get(owner.member) is owner:
                    del self.hosts[owner.member]
            self._owners[told.rank] = host
            host.ranks.add(told.rank)
            rank = self.job.ranks.setdefault(told.rank, Rank(told.rank, joined_at=now))
            rank.placement = placement_from(told)
        self._most_ranks_on_a_host = max(self._most_ranks_on_a_host, len(host.ranks))
        self.job.silent_after = SILENT_AFTER + 2 * self.expected_hosts / _SUMMARIES_PER_SECOND
        within(len(host.channels) + len(summary.channels), MAX_CHANNELS_PER_HOST, "channels on one host")
        for definition in summary.channels:
            require(definition.id == len(host.channels), "channels must be defined in order")
            channel = self._channels.define(definition, host.member)
            self._host_channels += channel not in host.ids
            host.ids[channel] = definition.id
            host.channels.append(channel)

    def _take_positions(self, host: Host, summary: peer.Summary, now: float) -> None:
        moved = zip(summary.moved_channels, summary.moved_members, summary.moved_sequences, strict=False)
        for number, members, sequence in moved:
            channel = self._channel(host, number)
            require(channel in host.ids, "a channel that was retired has moved")
            if channel not in self.comparisons:
                self.comparisons[channel] = Comparison(
                    channel, now, is_of_a_sample=self.examined is not self.hosts
                )
            comparison = self.comparisons[channel]
            comparison.moved(host, members, sequence)
            self.unsettled.add(comparison)
        asked = summary.digests.stretches
        answers = zip(summary.digests.values, summary.digests.balances, strict=False)
        for number, after, until, parts in zip(
            asked.channels, asked.after, asked.until, asked.parts, strict=False
        ):
            own = list(itertools.islice(answers, min(parts, MAX_PARTS)))
            require(len(own) == parts, "a digest lacks some of its parts")
            if asker := self.comparisons.get(self._channel(host, number)):
                asker.answered(host, (after, until, parts), own, now)

    def _channel(self, host: Host, number: int) -> Channel:
        require(number < len(host.channels), "a summary names an undefined channel")
        return host.channels[number]

    def _rank(self, host: Host, number: int) -> Rank:
        require(number in host.ranks, "a summary speaks of a rank that is not on its host")
        return self.job.ranks[number]


def _not_compared(channel: Channel) -> str:
    return (
        f"{group_label(channel)} is not compared across hosts for a minute, after false alarms of its digests"
    )
