"""Watches the trainer process from outside: stop signals, resource use and the end."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rankwatch.client.relay.cgroup import Cgroup
from rankwatch.client.relay.lulls import LullWatcher
from rankwatch.client.relay.siblings import StartingSiblings
from rankwatch.client.relay.suspensions import Suspension, SuspensionWatcher
from rankwatch.client.relay.threads import start_thread
from rankwatch.client.relay.work import WorkMeter
from rankwatch.common.handover import Descriptors
from rankwatch.common.limits import HEARTBEAT_SECONDS, RELAY_LOOK_SECONDS
from rankwatch.common.process_state import STOP_SIGNALS, exit_status, is_readable, tells_of_a_stop
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

# However the delivery of the last batch goes, the relay is gone this long after its trainer.
LINGER_SECONDS = 2.5

_LOOK_SECONDS_WITHOUT_PIDFD = 0.02


@dataclass(frozen=True)
class End:
    time_ns: int
    still_running: bool
    exit_status: int | None
    oom_kills: int


class Trainer:
    def __init__(self, pid: int, ring: Ring, descriptors: Descriptors, alive_ns: int = 0) -> None:
        """`alive_ns` is when it was last known to live, since it may have died while the relay started."""
        self.pid = pid
        self.descriptors = descriptors
        self.stop_signal_ns = 0
        self.end: End | None = None
        self.wake = threading.Event()  # set at the end, and by whoever else has news for the main thread
        self._ring = ring
        self._signals_fd = descriptors.signals
        self._signals_read_ns = 0
        self._signals_closed = False
        self._process_fd = descriptors.process
        self._looking = threading.Lock()
        self._alive_ns = alive_ns or time.monotonic_ns()
        self.lulls = LullWatcher(pid, ring, self._alive_ns)
        self._cgroup = Cgroup()
        self._oom_kills_before = self._cgroup.oom_kills()
        self._suspensions: SuspensionWatcher | None = None
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            self._work, self._siblings = WorkMeter(process, self.lulls), StartingSiblings(process, ring)
            self._process = process
        start_thread("rankwatch-watch", self._watch)

    def oom_kills(self) -> int:
        return max(0, self._cgroup.oom_kills() - self._oom_kills_before)

    def usage(self) -> dict[str, Any]:
        """The fields of ProcessUsage. Empty once the process is gone."""
        if process := self._process:
            with contextlib.suppress(psutil.Error), process.oneshot():
                used, limit = self._cgroup.memory()
                return {
                    "cpu_seconds": sum(process.cpu_times()[:2]),
                    "resident_bytes": process.memory_info().rss,
                    "stopped": self._is_stopped(),
                    "cgroup_bytes": used,
                    "cgroup_limit_bytes": limit,
                    "worked_ns": self._work.worked_ns(),
                    "moves_data": self._work.moves_data,
                    "peers_starting_ns": self._siblings.last_seen_ns(),
                }
        return {}

    def watch_for_suspensions(self) -> None:
        """To be called after the relay's slow imports, which would look like one."""
        self._suspensions = SuspensionWatcher(self._ring, self._is_stopped)

    def suspensions(self) -> list[Suspension]:
        return self._suspensions.look() if self._suspensions else []

    def look(self) -> None:
        """Bring `stop_signal_ns` and `end` up to date. Any thread may: the one that watches can be behind."""
        with self._looking:
            if self.end:
                return
            began, gone = time.monotonic_ns(), self._is_gone()
            self._read_signals(self._signals_fd)
            if gone:
                self._read_signals(self.descriptors.unforwarded_signals)
            if gone or self._ring.words[layout.RETIRED]:
                self._record_end(gone)
            self._alive_ns = began

    def _watch(self) -> None:
        has_pidfd = self._process_fd >= 0
        while not self.end:
            signals_fd = -1 if self._signals_closed else self._signals_fd
            is_readable(
                RELAY_LOOK_SECONDS if has_pidfd else _LOOK_SECONDS_WITHOUT_PIDFD, signals_fd, self._process_fd
            )
            self.look()
            self.suspensions()
        time.sleep(LINGER_SECONDS)
        os._exit(0)

    def _record_end(self, gone: bool) -> None:
        at = time.monotonic_ns()
        if (
            gone and at - self._alive_ns > RELAY_LOOK_SECONDS * 1e9
        ):  # the checks take its times to be this good
            # Dated now, it would seem to have outlived ranks that were killed with it, or because of it.
            at = min(at, self._last_sign_of_life_ns() + int(HEARTBEAT_SECONDS * 1e9))
        status = self._exit_status() if gone else None
        if self.stop_signal_ns or (status is not None and -status in STOP_SIGNALS):
            self.stop_signal_ns = min(self.stop_signal_ns or at, at)
        self.end = End(at, not gone, status, self.oom_kills())
        self.wake.set()

    def _last_sign_of_life_ns(self) -> int:
        words = self._ring.words
        last_event = self._ring.read_events(max(words[layout.EVENTS_HEAD] - 1, 0), 1).columns()
        return max(self._alive_ns, words[layout.POLLED_NS], *last_event.get("times_ns", ()))

    def _read_signals(self, fd: int) -> None:
        try:
            data = os.read(fd, 65_536)
        except BlockingIOError:
            return
        now, left_at = time.monotonic_ns(), self._ring.words[layout.SIGNAL_UNREAD_NS]
        if tells_of_a_stop(data):
            # Once a signal is dated by the leaving, a launcher's second one must not move it.
            came_before_it_left = left_at > self._signals_read_ns or 0 < left_at == self.stop_signal_ns
            self.stop_signal_ns = left_at if came_before_it_left else now
            self._ring.words[layout.STOP_SIGNAL_NS] = self.stop_signal_ns
        self._signals_read_ns, self._signals_closed = now, not data

    def _is_stopped(self) -> bool:
        """Not by psutil, which another thread's `oneshot` makes answer from its cache."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
        return False

    def _is_gone(self) -> bool:
        if self._process_fd >= 0:
            return is_readable(0, self._process_fd)
        with contextlib.suppress(psutil.Error):
            process = self._process
            return not (process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return True

    def _exit_status(self) -> int | None:
        """From the zombie if its parent has not reaped it yet, else from a recent kernel's pidfd."""
        with contextlib.suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{self.pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
            # The kernel also shows 0 to those whom it will not tell.
            if fields[0] == "Z" and int(fields[49]):
                return os.waitstatus_to_exitcode(int(fields[49]))
        return exit_status(self._process_fd)
