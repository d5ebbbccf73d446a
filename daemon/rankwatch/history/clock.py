"""The sidecar's clocks: monotonic for judging, and the wall clock, which can be wrong, for people."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

STEP_BELIEVED_SECONDS = 60.0
RETENTION_BELIEVED_SECONDS = 24 * 3600.0

_DRIFT_SECONDS = 1.0


@dataclass(frozen=True)
class Now:
    monotonic: float
    wall: float

    @property
    def offset(self) -> float:
        """From the monotonic clock to the wall clock."""
        return self.wall - self.monotonic


class SteadyClock:
    """Follows a step of the wall clock once it has lasted a minute, or as long as the time before it."""

    def __init__(self, first: Now) -> None:
        self._offset, self._since = first.offset, first.monotonic
        self._stepped_at = math.inf

    def steadied(self, now: Now) -> Now:
        if abs(now.offset - self._offset) < _DRIFT_SECONDS:
            self._offset, self._stepped_at = now.offset, math.inf
            return now
        stepped_at = self._stepped_at = min(self._stepped_at, now.monotonic)
        if now.monotonic - stepped_at > min(stepped_at - self._since, STEP_BELIEVED_SECONDS):
            self._offset, self._since, self._stepped_at = now.offset, stepped_at, math.inf
        return Now(now.monotonic, now.monotonic + self._offset)


class RetentionClock:
    """The time by which records are deleted for their age. In doubt it is behind, which loses nothing.

    It starts only after a day, since a host can boot with a wrong clock. It follows a step back at once, and
    takes as long to follow a step ahead as that step is long.
    """

    def __init__(self, first: Now) -> None:
        self._offset = first.offset
        self._started_at = self._read_at = first.monotonic

    def wall_time(self, now: Now) -> float:
        self._offset = min(now.offset, self._offset + now.monotonic - self._read_at)
        self._read_at = now.monotonic
        is_trusted = now.monotonic - self._started_at >= RETENTION_BELIEVED_SECONDS
        return now.monotonic + self._offset if is_trusted else -math.inf


def read_clock() -> Now:
    return _CLOCK.steadied(_system_time())


def _system_time() -> Now:
    return Now(time.monotonic(), time.time())


_CLOCK = SteadyClock(_system_time())
