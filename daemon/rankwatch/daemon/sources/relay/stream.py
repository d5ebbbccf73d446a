"""One stream from one relay, and the rank of the snapshot that it writes."""

from __future__ import annotations

import math

from rankwatch.common.handover import Descriptors
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.live import Feed
from rankwatch.daemon.sources.relay import departures, events
from rankwatch.daemon.sources.relay.checkpoints import apply_checkpoint_step
from rankwatch.daemon.sources.relay.definitions import Definitions
from rankwatch.daemon.sources.relay.hardware import apply_hardware
from rankwatch.daemon.sources.relay.recovery import Recovery, are_plausible
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.daemon.sources.validation import MAX_BLIND_SPOTS, require, validate_batch, within
from rankwatch.diagnosis.model.reconcile import forget_old
from rankwatch.proto.v1 import ingest_pb2 as ingest

MAX_PENDING_PER_RANK = 65_536

_HEARTBEAT_FIELDS = {
    "number",
    "complete_until_ns",
    "polled_ns",
    "events",
    "usage",
    "stop_signal_ns",
    "position",
    "optimizer_steps",
    "serves",
    "lull",  # the lead gets what it changes of the rank
    "step_samples",
    "hardware",  # which is no part of a rank's details
}


class RelayStream:
    """A live source. It stands alone: it needs nothing that an earlier stream said of the rank."""

    def __init__(self, run: HostRun, feed: Feed, hello: ingest.Hello) -> None:
        self.feed = feed
        self.definitions = Definitions(run.job, feed.rank, feed.totals)
        self._run = run
        self._recovery: Recovery | None = None
        self._position = ingest.RingPosition()
        self._usage = ingest.ProcessUsage()
        self._signals = departures.StopSignals(feed.rank)
        self._largest_joint_group = 0
        self._is_waiting = False
        self._delivered_events = hello.delivered_events

    def take(self, batch: ingest.Batch, now: float) -> None:
        """Raises Refusal, after which the rank must be treated as unwatched."""
        feed, rank, clock = self.feed, self.feed.rank, self.feed.clock
        require(not feed.ended, "a batch came after the last one")
        if batch.HasField("membership"):
            self._run.learn_membership(rank.number, batch.membership)
        self._largest_joint_group = max(
            [self._largest_joint_group, *(each.joint.size for each in batch.groups)]
        )
        validate_batch(batch, self._run.job.world_size, self._largest_joint_group)
        feed.heard_at = now
        self._position.CopyFrom(batch.position)
        clock.observe(max(batch.complete_until_ns, batch.polled_ns), now)
        self.definitions.take(batch)
        feed.progress.take_pauses(batch)
        if batch.dropped_events:
            delivered = min(batch.dropped_events, self._delivered_events)
            feed.totals.dropped_events += batch.dropped_events - delivered
            events.lose_events(rank, clock.at(batch.events.times_ns[0]) if batch.events.kinds else now)
        self._delivered_events = 0  # they are the oldest, so only the first batch can have lost them
        feed.steps.take(batch)
        if batch.events.kinds:
            events.apply_events(batch.events, clock.offset, self.definitions, feed.totals, feed.times)
            if batch.serves:
                feed.progress.lulls.requests.take(batch.events, self.definitions.signatures, rank.number)
            pending = sum(len(track.pending) for track in rank.tracks)
            within(pending, MAX_PENDING_PER_RANK, "pending operations on one rank")
            for track in rank.tracks:
                forget_old(track)
        events.apply_counters(batch.counters, self.definitions.lanes)
        for closed in batch.closed_groups:
            self._close_group(closed)
        self._take_process(batch)
        feed.progress.take_steps(batch)
        feed.changes += any(field.name not in _HEARTBEAT_FIELDS for field, _ in batch.ListFields()) or bool(
            batch.events.kinds
        )

    def take_descriptors(self, descriptors: Descriptors) -> bool:
        """False if they are of no use, and the caller's to close."""
        if self._recovery or not are_plausible(descriptors):
            return False
        self._recovery = Recovery(self.feed, descriptors)
        return True

    def look(self, now: float) -> bool:
        feed = self.feed
        if not feed.ended and feed.rank.watched and self._run.feeds[feed.rank.number] is feed:
            if self._recovery:
                self._recovery.finish(self.take, self._position, self.definitions.lanes, now)
            return True
        if self._recovery:
            self._recovery.close()
        return False

    def _close_group(self, closed: ingest.GroupClosed) -> None:
        require(closed.group in self.definitions.groups, "an undefined group was closed")
        group, at = self.definitions.groups[closed.group], self.feed.clock.at(closed.time_ns)
        self._run.job.closed_groups.setdefault(group, at)
        for track in self.feed.rank.tracks:
            if track.channel.group is group:
                track.closed_at = at

    def _take_work(self, usage: ingest.ProcessUsage) -> None:
        rank = self.feed.rank
        if usage.peers_starting_ns:
            rank.activity.peers_starting_at = self.feed.clock.at(usage.peers_starting_ns)
        if not usage.worked_ns:
            return
        rank.activity.work(self.feed.clock.at(usage.worked_ns), self._is_waiting)
        # As of the end of the pause, if this is the last look before it.
        self._is_waiting = any(op.blocking or op.waited_at for t in rank.tracks for op in t.pending.values())

    def _take_process(self, batch: ingest.Batch) -> None:
        feed, rank, clock = self.feed, self.feed.rank, self.feed.clock
        for reason in map(short, batch.blind_spots[: MAX_BLIND_SPOTS - len(rank.blind_spots)]):
            if reason not in rank.blind_spots:  # the hooks and the relay can both find a library
                rank.blind_spots.append(reason)
        gaps = rank.measurement_gaps
        gaps += map(short, batch.measurement_gaps[: MAX_BLIND_SPOTS - len(gaps)])
        if batch.HasField("usage"):
            feed.totals.cpu_seconds = batch.usage.cpu_seconds
            feed.totals.resident_bytes = batch.usage.resident_bytes
            rank.stopped = batch.usage.stopped
            self._usage.CopyFrom(batch.usage)
            self._take_work(batch.usage)
        if batch.HasField("hardware"):
            apply_hardware(rank, feed.totals, batch.hardware, clock.at)
        if batch.polled_ns:
            rank.polled_at = clock.at(batch.polled_ns)
        for step in batch.checkpoints:
            apply_checkpoint_step(rank, feed.totals, step, clock.at(step.time_ns))
        self._signals.take(batch.stop_signal_ns, clock.at(batch.stop_signal_ns))
        for leaving in batch.leavings:
            departures.apply_leaving(rank, leaving, clock.at(leaving.time_ns))
        if batch.complete_until_ns:
            rank.heard_until = clock.at(batch.complete_until_ns)
        if batch.HasField("end"):
            departures.apply_end(rank, batch.end, clock.at(batch.end.time_ns), feed.container, self._usage)
            rank.heard_until, feed.ended = math.inf, True
