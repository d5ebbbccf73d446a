"""The hooks' one thread. It finds completions, leaves a heartbeat and answers the relay."""

from __future__ import annotations

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Protocol

from rankwatch.hooks.process.exceptions import exception_fields, handled_by_main_thread
from rankwatch.hooks.process.motion import Motion
from rankwatch.hooks.process.prctl import name_this_thread
from rankwatch.hooks.process.warn import warn_once
from rankwatch.proto import ring as layout
from rankwatch.proto.limits import MAX_FRAMES_PER_THREAD, MAX_THREADS_PER_INSPECTION
from rankwatch.proto.ring import Ring

THREAD_NAME = "rankwatch-poll"

# Fast only while operations end with nobody waiting on them, as DDP's do.
FAST_SECONDS = 0.005
_SLOW_SECONDS = 0.05
STAY_FAST_SECONDS = 2.0
_RELAY_START_SECONDS = 60.0


class StopEvent(Protocol):
    """As threading.Event. The native tap's finds ends while it waits."""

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
        self._events_seen = 0
        self._motion = Motion()
        self._thread = threading.Thread(
            target=self._run, args=(periodic, on_error), name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter ends can abort the process."""
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1.0)

    def _run(self, periodic: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        """The callbacks are not kept, since a cycle through them would hold the ring until a collection."""
        try:
            name_this_thread(THREAD_NAME)
            fast_until = next_periodic = 0.0
            while not self._stopping.wait(FAST_SECONDS if time.monotonic() < fast_until else _SLOW_SECONDS):
                now_ns = time.monotonic_ns()
                now = now_ns / 1e9
                if self._poll():
                    fast_until = now + STAY_FAST_SECONDS
                self._ring.words[layout.POLLED_NS] = now_ns
                self._answer_relay()
                if now >= next_periodic:
                    next_periodic = now + 4 * _SLOW_SECONDS
                    self._attend_to_relay(now)
                    self._look_for_motion(now_ns)
                    periodic()
        except Exception as error:
            on_error(error)

    def _attend_to_relay(self, now: float) -> None:
        if notice := self._ring.notice.read():
            warn_once("relay", notice)
        elif self._relay_is_missing(now):
            warn_once("relay", "this rank's relay is not running, so it trains on unwatched")

    def _look_for_motion(self, now_ns: int) -> None:
        """A rank that communicates is not looked at."""
        words = self._ring.words
        seen, self._events_seen = self._events_seen, words[layout.EVENTS_HEAD]
        if seen != self._events_seen:
            self._motion.forget()
        elif self._motion.has_moved(now_ns / 1e9):
            words[layout.CODE_MOVED_NS] = now_ns

    def _answer_relay(self) -> None:
        words = self._ring.words
        if (wanted := words[layout.STACKS_WANTED]) != words[layout.STACKS_GIVEN]:
            handling = handled_by_main_thread()
            answer = {"threads": _own_stacks(), "handling": handling and exception_fields(handling)}
            self._ring.stacks.write(json.dumps(answer))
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


def _own_stacks() -> list[dict[str, object]]:
    """The fallback for py-spy, in the shape of its output."""
    frames = sys._current_frames()
    return [
        {
            "thread_name": thread.name,
            "frames": [
                {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
                for frame, line in traceback.walk_stack(frames[thread.ident])
            ][:MAX_FRAMES_PER_THREAD],
        }
        for thread in threading.enumerate()[:MAX_THREADS_PER_INSPECTION]
        if thread.ident in frames
    ]
