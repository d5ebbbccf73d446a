"""What fills a snapshot while a job runs.

A live source gets a rank's `Feed` from `Sidecar.join`, or finds it in a run, and writes to it as its
messages arrive. Once it is in `Sidecar.sources`, it also has a turn before each round of checks.
"""

from __future__ import annotations

import math
from typing import Protocol

from rankwatch.daemon.sources.decoding import placement_from, short
from rankwatch.daemon.sources.progress import RankProgress
from rankwatch.daemon.sources.step_shares import StepSource
from rankwatch.daemon.sources.totals import RankTotals
from rankwatch.diagnosis.model.snapshot import Job, Rank
from rankwatch.diagnosis.timing.collector import TimingCollector
from rankwatch.diagnosis.timing.rank_times import RankTimes
from rankwatch.proto.v1.ingest_pb2 import Hello

# A rank whose messages take less than this, by our clock against its own, has our clock.
_SAME_CLOCK_SECONDS = 1.0


class LiveSource(Protocol):
    feed: Feed

    def look(self, now: float) -> bool:
        """False once it has no more to say, and has let go of what it held. A Refusal unwatches the rank."""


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
    """One process in one run, as live sources know it. It replaces any earlier feed of its rank."""

    def __init__(
        self, job: Job, hello: Hello, clock: Clock, collector: TimingCollector, host_name: str
    ) -> None:
        told = hello.placement
        placement = placement_from(told)
        placement.host = host_name
        if earlier := job.ranks.get(told.rank):
            for track in earlier.tracks:
                del track.channel.tracks[told.rank]
                track.channel.partly_forgotten |= track.closed_at is not None
        self.rank = job.ranks[told.rank] = Rank(told.rank, placement, joined_at=clock.at(hello.sent_ns))
        self.rank.activity.longest_pause = (
            earlier.activity.longest_pause if earlier else job.longest_pauses.get(told.rank, 0.0)
        )
        self.instance = short(hello.instance)
        self.container = hello.pid_namespace
        self.torch_version = short(hello.torch_version)
        self.tap = short(hello.tap)
        self.clock = clock
        self.totals = RankTotals()
        self.times = RankTimes(collector)
        self.steps = StepSource(self.rank, self.totals, self.times.steps, clock.at, self.torch_version)
        self.progress = RankProgress(self.rank, clock.at, is_resumed=bool(hello.run))
        self.changes = 0  # messages that said more than that time has passed, so the lead must hear again
        self.heard_at = math.inf  # when the latest message arrived
        self.ended = False  # the rank has said that nothing more will come
        self.closed_at: float | None = None  # its connection is over, with or without that
        self.wanted_inspections: list[int] = []
        self._job = job

    def is_of_process(self, hello: Hello) -> bool:
        """Its process has gone on to that run."""
        departure, process = self.rank.departure, (hello.placement.pid, hello.pid_namespace)
        is_alive = departure is None or departure.ended_at is None
        return is_alive and (self.rank.placement.pid, self.container) == process

    def close(self, now: float) -> None:
        if self.closed_at is None:
            self.closed_at = now
            self.rank.relay_lost = not self.ended
            if not self.ended and now - self.heard_at > self._job.silent_after:  # killed while it was frozen
                self.rank.activity.suspensions.append((self.heard_at, now))
            self.changes += 1
