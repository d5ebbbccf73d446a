"""The hooks' one thread. It finds completions, leaves a heartbeat and answers the relay."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Protocol

from rankwatch.common.limits import HEARTBEAT_SECONDS
from rankwatch.hooks.process.exceptions import exception_fields, inert_text
from rankwatch.hooks.process.stacks import look_at_threads
from rankwatch.hooks.process.threads import Thread
from rankwatch.hooks.process.warn import warn_once
from rankwatch.proto import ring as layout
from rankwatch.proto.release import UPGRADE_BOTH
from rankwatch.proto.ring import Ring

THREAD_NAME = "rankwatch-poll"

# Fast only while operations end with nobody waiting on them, as DDP's do.
FAST_SECONDS = 0.005
STAY_FAST_SECONDS = 2.0
_RELAY_START_SECONDS = 60.0


class StopEvent(Protocol):
    """As threads.Event. The native tap's finds ends while it waits."""

    def wait(self, timeout: float, /) -> bool: ...

    def set(self) -> None: ...


class Poller:
    def __init__(
        self,
        ring: Ring,
        poll: Callable[[], bool],
        periodic: Callable[[], None],
        on_error: Callable[[Exception], None],
        stopping: StopEvent,
    ) -> None:
        self._ring = ring
        self._poll = poll
        self._started_at = time.monotonic()
        self._stopping = stopping
        self._thread = Thread(THREAD_NAME, lambda: self._run(periodic, on_error))

    def stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter ends can abort the process."""
        self._stopping.set()
        self._thread.join(1.0)

    def _run(self, periodic: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        """The callbacks are not kept, since a cycle through them would hold the ring until a collection."""
        try:
            fast_until = next_periodic = 0.0
            while not self._stopping.wait(
                FAST_SECONDS if time.monotonic() < fast_until else HEARTBEAT_SECONDS
            ):
                now_ns = time.monotonic_ns()
                now = now_ns / 1e9
                if self._poll():
                    fast_until = now + STAY_FAST_SECONDS
                self._ring.words[layout.POLLED_NS] = now_ns
                self._answer_relay()
                if now >= next_periodic:
                    next_periodic = now + 4 * HEARTBEAT_SECONDS
                    self._attend_to_relay(now)
                    periodic()
        except Exception as error:
            on_error(error)

    def _attend_to_relay(self, now: float) -> None:
        if notice := self._ring.notice.read():
            warn_once("release" if UPGRADE_BOTH in notice else "relay", notice)
        elif self._relay_is_missing(now):
            warn_once("relay", "this rank's relay is not running, so it trains on unwatched")

    def _answer_relay(self) -> None:
        words = self._ring.words
        if (wanted := words[layout.STACKS_WANTED]) != words[layout.STACKS_GIVEN]:
            threads, error = look_at_threads()
            handling = None if error is None else exception_fields(error, inert_text(error))
            self._ring.stacks.write(json.dumps({"threads": threads, "handling": handling}))
            words[layout.STACKS_GIVEN] = wanted

    def _relay_is_missing(self, now: float) -> bool:
        if relay_pid := self._ring.words[layout.RELAY_PID]:
            return has_ended(relay_pid)
        return now - self._started_at > _RELAY_START_SECONDS


def has_ended(pid: int) -> bool:
    """Also if nobody has reaped it, as in a container without an init."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2].startswith(b"Z")
    except OSError as error:
        return isinstance(error, (FileNotFoundError, ProcessLookupError))
