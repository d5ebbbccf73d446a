"""These have moved."""

from rankwatch.daemon.sources.runs import (
    KEEP_ENDED_SECONDS,
    LOST_AFTER_SECONDS,
    HostRun,
    HostRuns,
    Membership,
)
from rankwatch.daemon.sources.validation import MAX_RANKS, MAX_RIVALS

__all__ = [
    "KEEP_ENDED_SECONDS",
    "LOST_AFTER_SECONDS",
    "MAX_RANKS",
    "MAX_RIVALS",
    "HostRun",
    "HostRuns",
    "Membership",
]
