"""Running totals for the metrics. Checks never read them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.model.snapshot import Checkpoint, Track

# Upper bounds in seconds, from a small collective on NVLink to torch's default timeout.
DURATION_BUCKETS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0)


@dataclass(slots=True)
class Durations:
    seconds: float = 0.0
    counts: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BUCKETS) + 1))

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self.counts[bisect_left(DURATION_BUCKETS, seconds)] += 1

    def add_all(self, durations: list[float]) -> None:
        self.seconds += sum(durations)
        durations, below = sorted(durations), 0
        for bucket, bound in enumerate((*DURATION_BUCKETS, math.inf)):
            within = bisect_right(durations, bound)
            self.counts[bucket] += within - below
            below = within


@dataclass(slots=True)
class OpTotals:
    """One rank's operations of one type on one track."""

    started: int = 0
    bytes: int = 0
    # By how they were timed: "host", "coarse" or "device".
    durations: defaultdict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))


@dataclass(slots=True)
class RankTotals:
    operations: dict[Track, defaultdict[str, OpTotals]] = field(default_factory=dict)  # by type
    dropped_events: int = 0
    failures: Counter[FailureCode] = field(default_factory=Counter)
    hardware_events: Counter[str] = field(default_factory=Counter)  # by kind
    hardware_counted_until_ns: int = 0
    cpu_seconds: float | None = None
    resident_bytes: int | None = None
    # By operation, and the first also by phase.
    checkpoint_seconds: defaultdict[tuple[str, str], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    checkpoint_bytes: Counter[str] = field(default_factory=Counter)
    checkpoint_failures: Counter[str] = field(default_factory=Counter)
    last_checkpoint: Checkpoint | None = None
    last_save_at: float | None = None

    def of(self, track: Track) -> defaultdict[str, OpTotals]:
        return self.operations.setdefault(track, defaultdict(OpTotals))
