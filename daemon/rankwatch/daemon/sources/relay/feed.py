"""One stream from one relay, and the rank of the snapshot that it writes."""

from __future__ import annotations

import math

from rankwatch.daemon.sources.relay import departures, events
from rankwatch.daemon.sources.relay.checkpoints import apply_checkpoint_step
from rankwatch.daemon.sources.relay.definitions import Definitions, placement_from, short
from rankwatch.daemon.sources.relay.hardware import apply_hardware
from rankwatch.daemon.sources.relay.progress import RankProgress
from rankwatch.daemon.sources.relay.totals import RankTotals
from rankwatch.daemon.sources.validation import require, validate_batch, within
from rankwatch.diagnosis.model.reconcile import forget_old
from rankwatch.diagnosis.model.snapshot import Job, Rank
from rankwatch.diagnosis.timing.collector import TimingCollector
from rankwatch.diagnosis.timing.rank_times import RankTimes
from rankwatch.proto.v1 import ingest_pb2 as ingest

MAX_PENDING_PER_RANK = 65_536
MAX_BLIND_SPOTS = 24

_HEARTBEAT_FIELDS = {
    "number",
    "complete_until_ns",
    "polled_ns",
    "events",
    "usage",
    "stop_signal_ns",
    "position",
    "optimizer_steps",
    "hardware",  # which is no part of a rank's details
}
# A rank whose messages take less than this, by our clock against its own, has our clock.
_SAME_CLOCK_SECONDS = 1.0


class Clock:
    """Turns a rank's monotonic time into the sidecar's. They differ only across time namespaces."""

    def __init__(self) -> None:
        self._least_delay = math.inf

    def observe(self, sent_ns: int, received_at: float) -> None:
        if sent_ns:
            self._least_delay = min(self._least_delay, received_at - sent_ns * 1e-9)

    @property
    def offset(self) -> float:
        delay = self._least_delay
        return 0.0 if 0 <= delay < _SAME_CLOCK_SECONDS or delay == math.inf else delay

    def at(self, time_ns: int) -> float:
        return time_ns * 1e-9 + self.offset

    def ranks_time(self, at: float) -> int:
        return min(max(int((at - self.offset) * 1e9), 1), 2**63)


class Feed:
    """Replaces whatever an earlier stream said of the rank, because a stream stands alone."""

    def __init__(
        self, job: Job, hello: ingest.Hello, clock: Clock, collector: TimingCollector, host_name: str
    ) -> None:
        told = hello.placement
        placement = placement_from(told)
        placement.host = host_name
        if earlier := job.ranks.get(told.rank):
            for track in earlier.tracks:
                del track.channel.tracks[told.rank]
                track.channel.partly_forgotten |= track.closed_at is not None
        self.rank = job.ranks[told.rank] = Rank(told.rank, placement, joined_at=clock.at(hello.sent_ns))
        self.rank.longest_pause = earlier.longest_pause if earlier else job.longest_pauses.get(told.rank, 0.0)
        self.instance = short(hello.instance)
        self.torch_version = short(hello.torch_version)
        self.tap = short(hello.tap)
        self.definitions = Definitions(job, self.rank)
        self.totals = RankTotals()
        self.changes = 0  # batches that said more than that time has passed
        self.ended = False  # the relay has said that nothing more will come
        self.closed_at: float | None = None  # its stream is over, with or without that
        self.wanted_inspections: list[int] = []
        self.times = RankTimes(collector, hello.device_timing_period)
        self.progress = RankProgress(self.rank, self.times.excuses, clock.at, is_resumed=bool(hello.run))
        self._job = job
        self.clock = clock
        self.position = ingest.RingPosition()
        self.may_be_recovered = False  # from its ring, whose events then need the signatures
        self._container = hello.pid_namespace
        self._usage = ingest.ProcessUsage()
        self._signals = departures.StopSignals(self.rank)
        self._largest_joint_group = 0
        self._is_waiting = False
        self._delivered_events = hello.delivered_events
        self._taken_at = math.inf

    def take(self, batch: ingest.Batch, now: float) -> None:
        """Raises Refusal, after which the rank must be treated as unwatched."""
        require(not self.ended, "a batch came after the last one")
        self._largest_joint_group = max(
            [self._largest_joint_group, *(each.joint.size for each in batch.groups)]
        )
        validate_batch(batch, self._job.world_size, self._largest_joint_group)
        rank, clock, self._taken_at = self.rank, self.clock, now
        self.position.CopyFrom(batch.position)
        clock.observe(max(batch.complete_until_ns, batch.polled_ns), now)
        self.definitions.take(batch)
        self.progress.take_pauses(batch)
        if batch.dropped_events:
            delivered = min(batch.dropped_events, self._delivered_events)
            self.totals.dropped_events += batch.dropped_events - delivered
            events.lose_events(rank, clock.at(batch.events.times_ns[0]) if batch.events.kinds else now)
        self._delivered_events = 0  # they are the oldest, so only the first batch can have lost them
        if batch.events.kinds:
            events.apply_events(batch.events, clock.offset, self.definitions, self.totals, self.times)
            pending = sum(len(track.pending) for track in rank.tracks)
            within(pending, MAX_PENDING_PER_RANK, "pending operations on one rank")
            for track in rank.tracks:
                forget_old(track)
        events.apply_counters(batch.counters, self.definitions.lanes)
        for closed in batch.closed_groups:
            self._close_group(closed)
        self._take_process(batch)
        self.progress.take_steps(batch)
        self.changes += any(field.name not in _HEARTBEAT_FIELDS for field, _ in batch.ListFields()) or bool(
            batch.events.kinds
        )

    def is_of_process(self, hello: ingest.Hello) -> bool:
        """Its process has gone on to that run."""
        departure = self.rank.departure
        is_alive = departure is None or departure.ended_at is None
        return is_alive and (self.rank.placement.pid, self._container) == (
            hello.placement.pid,
            hello.pid_namespace,
        )

    def close(self, now: float) -> None:
        if self.closed_at is None:
            self.closed_at = now
            self.rank.relay_lost = not self.ended
            if not self.ended and now - self._taken_at > self._job.silent_after:  # killed while it was frozen
                self.rank.suspensions = [*self.rank.suspensions, (self._taken_at, now)]
            self.changes += 1
            if not self.may_be_recovered:
                self.definitions.forget_signatures()

    def _close_group(self, closed: ingest.GroupClosed) -> None:
        require(closed.group in self.definitions.groups, "an undefined group was closed")
        group, at = self.definitions.groups[closed.group], self.clock.at(closed.time_ns)
        self._job.closed_groups.setdefault(group, at)
        for track in self.rank.tracks:
            if track.channel.group is group:
                track.closed_at = at

    def _take_work(self, usage: ingest.ProcessUsage) -> None:
        rank = self.rank
        if usage.peers_starting_ns:
            rank.peers_starting_at = self.clock.at(usage.peers_starting_ns)
        if not usage.worked_ns:
            return
        before, rank.worked_at = rank.worked_at, self.clock.at(usage.worked_ns)
        if before is not None and not self._is_waiting:
            rank.longest_pause = max(rank.longest_pause, rank.running_seconds(before, rank.worked_at))
        # As of the end of the pause, if this is the last look before it.
        self._is_waiting = any(op.blocking or op.waited_at for t in rank.tracks for op in t.pending.values())

    def _take_process(self, batch: ingest.Batch) -> None:
        rank, clock = self.rank, self.clock
        for reason in map(short, batch.blind_spots[: MAX_BLIND_SPOTS - len(rank.blind_spots)]):
            if reason not in rank.blind_spots:  # the hooks and the relay can both find a library
                rank.blind_spots.append(reason)
        gaps = rank.measurement_gaps
        gaps += map(short, batch.measurement_gaps[: MAX_BLIND_SPOTS - len(gaps)])
        if batch.HasField("usage"):
            self.totals.cpu_seconds = batch.usage.cpu_seconds
            self.totals.resident_bytes = batch.usage.resident_bytes
            rank.stopped = batch.usage.stopped
            self._usage.CopyFrom(batch.usage)
            self._take_work(batch.usage)
        if batch.HasField("hardware"):
            apply_hardware(rank, self.totals, batch.hardware, clock.at)
        if batch.polled_ns:
            rank.polled_at = clock.at(batch.polled_ns)
        for step in batch.checkpoints:
            apply_checkpoint_step(rank, self.totals, step, clock.at(step.time_ns))
        self._signals.take(batch.stop_signal_ns, clock.at(batch.stop_signal_ns))
        for leaving in batch.leavings:
            departures.apply_leaving(rank, leaving, clock.at(leaving.time_ns))
        if batch.complete_until_ns:
            rank.heard_until = clock.at(batch.complete_until_ns)
        if batch.HasField("end"):
            departures.apply_end(rank, batch.end, clock.at(batch.end.time_ns), self._container, self._usage)
            rank.heard_until, self.ended = math.inf, True
