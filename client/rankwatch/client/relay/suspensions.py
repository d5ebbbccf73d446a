"""Finds the times in which a trainer was stopped or frozen, alone or along with its relay."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable

from rankwatch.common.limits import (
    HEARTBEAT_SECONDS,
    MAX_EVENTS_PER_BATCH,
    MAX_SUSPENSIONS,
    RELAY_LOOK_SECONDS,
)
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

# A relay looks ten times a second, so one that has not for this long did not run.
_GAP_NS = 1_000_000_000
# A profiler stops a process for less.
_SHORTEST_NS = 300_000_000

Suspension = tuple[int, int]  # from, and until, which is 0 while it lasts


class SuspensionWatcher:
    def __init__(self, ring: Ring, is_stopped: Callable[[], bool]) -> None:
        self._ring = ring
        self._is_stopped = is_stopped
        self._ended: list[Suspension] = []
        self._stopped_ns = 0
        self._looked_ns = self._running_ns = time.monotonic_ns()
        self._events_head = ring.words[layout.EVENTS_HEAD]
        self._looking = threading.Lock()

    def look(self) -> list[Suspension]:
        """The latest, oldest first. Any thread may look, and one must do so steadily."""
        with self._looking:
            words = self._ring.words
            # Before the clock is read, in case this process is stopped in between.
            head, heartbeat_ns = words[layout.EVENTS_HEAD], words[layout.POLLED_NS]
            is_beating = time.monotonic_ns() - heartbeat_ns <= (HEARTBEAT_SECONDS + RELAY_LOOK_SECONDS) * 1e9
            is_stopped = not is_beating and self._is_stopped()
            now = time.monotonic_ns()
            if now - self._looked_ns >= _GAP_NS and not self._stopped_ns:
                self._note_gap(now)
            self._looked_ns, self._events_head = now, head
            if is_stopped:
                self._stopped_ns = self._stopped_ns or self._running_ns
            else:
                self._add(self._stopped_ns or now, now)
                self._stopped_ns, self._running_ns = 0, now
            is_lasting = self._stopped_ns and now - self._stopped_ns >= _SHORTEST_NS
            return [*self._ended, *([(self._stopped_ns, 0)] if is_lasting else [])][-MAX_SUSPENSIONS:]

    def _note_gap(self, now: int) -> None:
        """A freezer leaves no other trace. The trainer shared it if it recorded nothing for most of it."""
        events = self._ring.read_events(self._events_head, MAX_EVENTS_PER_BATCH)
        recorded = events.columns().get("times_ns", ())
        times = sorted(each for each in recorded if self._looked_ns < each < now)
        times += [now] * (len(recorded) < MAX_EVENTS_PER_BATCH)
        quiet = itertools.pairwise([self._looked_ns, *times])
        since, until = max(quiet, key=lambda each: each[1] - each[0], default=(now, now))
        if not events.dropped and 2 * (until - since) > now - self._looked_ns:
            self._add(since, until)
        self._running_ns = now

    def _add(self, since: int, until: int) -> None:
        if self._ended and since <= self._ended[-1][1] < until and since < until:
            since = self._ended.pop()[0]
        if until - since >= _SHORTEST_NS:
            self._ended = [*self._ended, (since, until)][-MAX_SUSPENSIONS:]
