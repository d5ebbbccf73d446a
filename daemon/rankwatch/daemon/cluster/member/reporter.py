"""One host's side of a job that has a lead: its summaries, and what it does with the lead's orders."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rankwatch.common import limits
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.daemon.cluster import digests
from rankwatch.daemon.cluster.member.screening import Screening
from rankwatch.daemon.cluster.status import HostStatus
from rankwatch.daemon.cluster.wire import parsed
from rankwatch.daemon.evaluate.carrying import LONGEST_SAVE_SECONDS
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.lulls import MAX_ERRAND_TIMES
from rankwatch.daemon.sources.peers.channels import define_channel
from rankwatch.daemon.sources.peers.timings import MAX_TIMINGS_PER_SUMMARY, TimingSampler
from rankwatch.daemon.sources.peers.writer import HARDWARE, RANK, DetailWriter
from rankwatch.daemon.sources.progress import MAX_MARKS, MAX_PAUSES
from rankwatch.daemon.sources.requests import MAX_REQUESTS
from rankwatch.daemon.sources.runs import HostRun, Membership
from rankwatch.daemon.sources.step_shares import MAX_STEP_SHARES
from rankwatch.daemon.sources.validation import MAX_BLIND_SPOTS, MAX_RANKS, require, within
from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.hardware import HardwareEvent
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Placement
from rankwatch.diagnosis.timing.collector import MAX_UNSETTLED, TimingCopy
from rankwatch.history.documents import make_printable
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.history.report_format import is_sound
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.attempt_pb2 import Attempt, HostOperations
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident, Stacks

_RANKS_ADMITTED_PER_SECOND = 2_048  # a TLS handshake takes the lead about 2 ms
_UNSAVED_SECONDS = LONGEST_SAVE_SECONDS + 1
MAX_INSPECTIONS_WAITING = MAX_RANKS
MAX_INSPECTIONS_PER_SUMMARY = 32
MAX_HISTORIES_IN_ORDERS = 16
MAX_INCIDENTS_IN_ORDERS = 16

_Message = TypeVar("_Message", Attempt, Incident, Stacks)


def connecting_seconds(world_size: int) -> float:
    """Over which a large job's hosts connect at random, since the lead cannot admit them all at once."""
    return world_size / _RANKS_ADMITTED_PER_SECOND if world_size > limits.MAX_EXAMINED_RANKS else 0.0


class Reporter:
    def __init__(
        self, run: HostRun, membership: Membership, registry: IncidentRegistry, sidecar_id: str, now: float
    ) -> None:
        self.run = run
        self.membership = membership
        self.status = HostStatus()
        self.is_released = False  # the lead has said that the whole job is over
        self.blind_spots: list[str] = []  # the lead's
        self.lead_heard_at = now
        self.lead = ""
        self.problem = ""
        self.is_refused = self.has_other_release = False  # that is the problem
        self.watched_ranks = 0
        self.interval = max(connecting_seconds(run.job.world_size), 0.1)
        self._screening = Screening(run.job)
        self.waits: dict[int, tuple[float, float]] = {}
        self.attempt: Attempt | None = None  # the lead's
        self.operations: HostOperations | None = None  # not yet sent
        self._progress: peer.Progress | None = None
        self._progress_at = self._operations_at = NEVER
        self._inspections: deque[Inspection] = deque(maxlen=MAX_INSPECTIONS_WAITING)
        self.send_now: Callable[[], None] = lambda: None  # makes the connection send a summary at once
        self._registry = registry
        self._stack_receivers: dict[object, Callable[[Stacks], None]] = {}
        self._sidecar_id = sidecar_id
        self._timings = run.timings_for_the_lead
        self._sent_timings: deque[TimingCopy] = deque(maxlen=MAX_TIMINGS_PER_SUMMARY)
        self.begin_stream(now)

    def begin_stream(self, now: float) -> peer.Introduction:
        self._ids: dict[Channel, int] = {}
        self._channels: list[Channel] = []
        self._placements: dict[int, Placement] = {}
        self._hardware: dict[int, tuple[list[HardwareEvent], list[str]]] = {}
        self._positions: dict[Channel, tuple[int, int]] = {}
        self._versions: dict[int, object] = {}
        self._ranges: list[tuple[Channel, list[int]]] = []  # asked for, with the bounds of their parts
        self._retired: list[int] = []
        self._histories: list[tuple[int, Channel, int]] = []  # asked for: of which rank, and before what
        self._wants_stacks = bool(self._stack_receivers)
        self._focuses: dict[Channel, int] = {}
        self._round = 0
        self._orders = peer.SummarizeResponse()
        self._screening.begin_stream()
        self._sampler, self._summarised_at = TimingSampler(), now
        # A lead that has restarted lacks those since it last saved.
        unsaved = [each for each in self._sent_timings if each[-1] > self.lead_heard_at - _UNSAVED_SECONDS]
        self._timings.extendleft(reversed(unsaved[: MAX_UNSETTLED - len(self._timings)]))
        self._sent_timings.clear()
        run = self.run
        return peer.Introduction(
            run=self.membership.run,
            secret=self.membership.secret,
            member=run.id,
            job=run.wanted_name,
            world_size=run.job.world_size,
            stall_after_seconds=run.job.stall_after,
            idle_after_seconds=run.job.idle_after or 0,
            helper=run.job.is_helper,
            sidecar=self._sidecar_id,
            launch=run.launch,
            owner=run.owner,
        )

    def keep_operations_for_the_lead(self) -> None:
        """Operations that other hosts have a part in are kept until the lead has compared them."""
        for channel in self.run.job.channels.values():
            if channel.confirmed is None and self._spans_hosts(channel):
                channel.confirmed = channel.agreed

    def report(self, status: HostStatus, now: float) -> None:
        before, self.status, orders = self.status, status, self._orders
        if orders.heartbeat_seconds:
            spanning = (each for each in self.run.job.channels.values() if each.confirmed is not None)
            self._screening.look(spanning, bool(status.alarm), orders, now)
            if status.has_ended > before.has_ended:
                self._screening.send_soon(orders, now)
        if (status != before and not self._orders.screened_out) or now >= self._screening.due_at:
            self.send_now()

    def add_progress(self, told: peer.Progress) -> None:
        progress = self._progress = self._progress or peer.Progress()
        del progress.suspensions[:], progress.lulls.under_way[:]
        progress.MergeFrom(told)
        progress.lulls.serving, requests = told.lulls.serving, progress.requests
        del progress.lulls.ended[:-MAX_ERRAND_TIMES]
        for column in (requests.ended_at, requests.seconds, requests.operations, requests.bytes):
            del column[:-MAX_REQUESTS]
        if len(progress.step_shares.steps) > MAX_STEP_SHARES:
            del progress.step_shares.steps[:-MAX_STEP_SHARES]
        del progress.marked_steps[:-MAX_MARKS], progress.marked_at[:-MAX_MARKS], progress.pauses[:-MAX_PAUSES]

    def add_inspection(self, inspection: Inspection) -> None:
        self._inspections.append(inspection)
        self.send_now()

    def request_stacks(self, asker: object, receive: Callable[[Stacks], None]) -> None:
        self._stack_receivers[asker], self._wants_stacks = receive, True
        self.send_now()

    def withdraw_request(self, asker: object) -> None:
        self._stack_receivers.pop(asker, None)

    def retire(self, channels: set[Channel]) -> None:
        """Their numbers stay taken, since the lead may be asking about them."""
        for channel in channels & self._ids.keys():
            self._retired.append(self._ids.pop(channel))
            self._positions.pop(channel, None)

    def summary(self, now: float) -> peer.Summary:
        job, summary = self.run.job, peer.Summary(sent_at=now, retired_channels=self._retired)
        self._retired = []
        summary.alarm, summary.done = self.status
        summary.wants_stacks, self._wants_stacks = self._wants_stacks, False
        for number, rank in job.ranks.items():
            summary.ranks.append(number)
            summary.heard_until.append(rank.heard_until if rank.watched else float("inf"))
            summary.polled_at.append(rank.polled_at)
            if self._placements.get(number) != rank.placement:
                self._placements[number] = dataclasses.replace(rank.placement)
                summary.placements.add(rank=number, **dataclasses.asdict(rank.placement))
            if self._hardware.get(number, ([], [])) != (rank.hardware, rank.measurement_gaps):
                self._hardware[number] = list(rank.hardware), list(rank.measurement_gaps)
                summary.hardware.add(rank=number, fields=HARDWARE.encode(rank))
        self._screening.write(summary, now)
        for channel in job.channels.values():
            self._add_channel(summary, channel)
        self._add_digests(summary)
        self._add_progress(summary, now)
        if self._orders.epoch:
            self._add_details(summary)
        while self._inspections and len(summary.inspections) < MAX_INSPECTIONS_PER_SUMMARY:
            summary.inspections.append(self._inspections.popleft())
        self._add_timings(summary, now)
        return summary

    def take_orders(self, orders: peer.SummarizeResponse, now: float) -> None:
        """Raises Refusal."""
        require(0 <= orders.heartbeat_seconds <= 60, "the heartbeat is out of range")
        self.lead_heard_at, self.lead, self.problem, self.is_refused = now, short(orders.lead), "", False
        self.interval = min(orders.interval_seconds, 60.0) if orders.interval_seconds > 0.05 else 0.05
        self.watched_ranks, self.is_released = orders.watched_ranks, orders.finished
        self.blind_spots = list(map(short, orders.blind_spots[:MAX_BLIND_SPOTS]))
        before, self._orders = self._orders, orders
        if before.screened_out:  # so the lead has passed over what it was told
            self._positions = {}
        if orders.epoch != before.epoch or before.screened_out > orders.screened_out:
            self._versions, self._hardware = {}, {}
        self._focuses = {self._channel(focus.channel): focus.sequence for focus in orders.focuses}
        if orders.round:
            self._take_ranges(orders.round, orders.ranges)
        for number, waited, caused in zip(
            orders.ranks, orders.waited_seconds, orders.caused_wait_seconds, strict=False
        ):
            if number in self.run.feeds:
                self.waits[number] = waited, caused
        for number in orders.inspect[:MAX_INSPECTIONS_WAITING]:
            if self.run.can_inspect(number):
                self.run.ask_for_stacks(number)
        asked = orders.histories[:MAX_HISTORIES_IN_ORDERS]
        self._histories += [(each.rank, self._channel(each.channel), each.before) for each in asked]
        del self._histories[:-MAX_HISTORIES_IN_ORDERS]
        self._take_documents(orders)

    def _take_documents(self, orders: peer.SummarizeResponse) -> None:
        within(len(orders.incidents), MAX_INCIDENTS_IN_ORDERS, "incidents in one message")
        for data in orders.incidents:
            self._mirror(data)
        if orders.attempt:
            attempt = _parsed(Attempt, orders.attempt)
            require(is_sound(attempt), "the lead's account of the job is malformed")
            self.attempt = attempt
        if orders.stacks:
            stacks, receivers, self._stack_receivers = (
                _parsed(Stacks, orders.stacks),
                self._stack_receivers,
                {},
            )
            for receive in receivers.values():
                receive(stacks)

    def _add_timings(self, summary: peer.Summary, now: float) -> None:
        """They wait until the lead has said how many it takes."""
        seconds, self._summarised_at = now - self._summarised_at, now
        if per_second := self._orders.timings_per_second:
            self._sampler.write(summary.timings, self._timings, self._ids, seconds, per_second, now)
            self._sent_timings += self._timings
        if per_second or self._orders.heartbeat_seconds:
            self._timings.clear()

    def _add_progress(self, summary: peer.Summary, now: float) -> None:
        """Less often to a lead that has more hosts."""
        if self._progress and (self.status.has_ended or now - self._progress_at >= max(1.0, self.interval)):
            summary.progress.CopyFrom(self._progress)
            self._progress, self._progress_at = None, now
        if (
            self.operations
            and not self._orders.screened_out
            and (self.status.has_ended or now - self._operations_at >= 20 * self.interval)
        ):
            summary.operations = self.operations.SerializeToString()
            self.operations, self._operations_at = None, now

    def _take_ranges(self, of_round: int, asked: peer.Ranges) -> None:
        self._round, self._ranges = of_round, []
        within(len(asked.channels), len(self._channels), "ranges in one message")
        for number, after, until, parts in zip(
            asked.channels, asked.after, asked.until, asked.parts, strict=False
        ):
            channel, fits = self._channel(number), 0 < parts <= until - after <= agreement.MAX_COMPARED
            require(fits and parts <= digests.MAX_PARTS, "a range is malformed")
            self._ranges.append((channel, digests.bounds(after, until, parts)))
            if not self._orders.heartbeat_seconds:
                channel.started_everywhere = max(channel.started_everywhere, until)
                channel.confirmed = min(after, self._focuses.get(channel, until) - 1)

    def _channel(self, number: int) -> Channel:
        require(number < len(self._channels), "the lead names an undefined channel")
        return self._channels[number]

    def _spans_hosts(self, channel: Channel) -> bool:
        here, members = self.run.job.ranks, channel.members
        return channel.kind is not ChannelKind.ANY_SOURCE and (
            len(members) > len(here) or not all(member in here for member in members)
        )

    def _add_channel(self, summary: peer.Summary, channel: Channel) -> None:
        if channel not in self._ids:
            self._ids[channel] = len(self._channels)
            self._channels.append(channel)
            summary.channels.append(define_channel(self._ids[channel], channel))
        if channel.disagreed_since is not None and channel.aligned:
            summary.disagreements.add(channel=self._ids[channel], sequence=channel.disagreed_at)
        tracks = [] if self._orders.screened_out else digests.comparable_tracks(channel)
        if tracks and self._spans_hosts(channel):
            position = len(tracks), min(map(agreement.settled, tracks))
            if self._positions.get(channel) != position:
                self._positions[channel] = position
                summary.moved_channels.append(self._ids[channel])
                summary.moved_members.append(position[0])
                summary.moved_sequences.append(max(position[1], 0))

    def _add_digests(self, summary: peer.Summary) -> None:
        asked, summary.round, self._ranges, self._round = self._ranges, self._round, [], 0
        for channel, edges in asked:
            for part in itertools.pairwise(edges):
                if found := digests.digest(channel, *part):
                    key = digests.range_key(digests.channel_key(channel), *part)
                    digests.write_digest(summary.asked_digests, channel, key, found)

    def _add_details(self, summary: peer.Summary) -> None:
        summary.epoch, writer = self._orders.epoch, DetailWriter(summary, self._ids, self._focuses)
        for number, feed in self.run.feeds.items():
            rank = feed.rank
            version = feed, feed.changes, rank.failed, RANK.encode(rank)
            unseen = [track.first_not_started_everywhere for track in rank.tracks]
            if self._versions.get(number) != (version, unseen):
                self._versions[number] = version, unseen
                writer.add(rank)
        asked, self._histories = self._histories, []
        for number, channel, before in asked:
            if number in channel.tracks and channel in self._ids:
                writer.add_history(channel.tracks[number], before)

    def _mirror(self, data: bytes) -> None:
        incident = _parsed(Incident, data)
        known = self._registry.get(incident.id, ADMINISTRATOR)
        # A lead may speak of its own job only.
        if incident.id and incident.kind and (known is None or known.incident.run == self.membership.run):
            incident.run, incident.launch, incident.job = self.membership.run, self.run.launch, self.run.name
            incident.lead, incident.mirrored = self.lead, True
            incident.owner.CopyFrom(self.run.owner)
            self._registry.put(incident)


def _parsed(kind: type[_Message], data: bytes) -> _Message:
    message = parsed(kind, data)
    make_printable(message, MAX_TEXT_CHARS)
    return message
