"""Running totals for the metrics. Checks never read them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from rankwatch.proto.failures import FailureCode

# Upper bounds in seconds, from a small collective on NVLink to torch's default timeout.
DURATION_BUCKETS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0)


@dataclass(slots=True)
class OpTally:
    """One rank's operations of one type on one lane."""

    started: int = 0
    bytes: int = 0
    seconds: float = 0.0
    durations: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BUCKETS) + 1))


@dataclass(slots=True)
class RankTally:
    dropped_events: int = 0
    failures: Counter[FailureCode] = field(default_factory=Counter)
    cpu_seconds: float | None = None
    resident_bytes: int | None = None
