"""Watches the trainer process from outside: stop signals, resource use and the end."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import struct
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwatch.client.relay import cgroup
from rankwatch.client.relay.threads import start_thread
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

# However the delivery of the last batch goes, the relay is gone this long after its trainer.
LINGER_SECONDS = 2.5

_LOOK_SECONDS = 0.25
_LOOK_SECONDS_WITHOUT_PIDFD = 0.02
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# The pipe carries signal numbers as bytes, and this text from faulthandler for an unhandled SIGTERM.
_STOP_MARKS = (*(bytes([number]) for number in _STOP_SIGNALS), b"Stack (", b"<no Python frame>")

_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 on
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("=Q52xi")


@dataclass(frozen=True)
class End:
    time_ns: int
    still_running: bool
    exit_status: int | None
    oom_kills: int


class Trainer:
    def __init__(self, pid: int, ring: Ring, signals_fd: int, process_fd: int) -> None:
        self.pid = pid
        self.stop_signal_ns = 0
        self.end: End | None = None
        self.wake = threading.Event()  # set at the end, and by whoever else has news for the main thread
        self._ring = ring
        self._signals_fd = signals_fd
        self._signals_read_ns = 0
        self._process_fd = process_fd
        self._oom_kills_before = cgroup.oom_kills()
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        start_thread("rankwatch-watch", self._watch)

    def oom_kills(self) -> int:
        return max(0, cgroup.oom_kills() - self._oom_kills_before)

    def usage(self) -> tuple[float, int, bool] | None:
        """CPU seconds, resident bytes, and whether it is stopped."""
        if process := self._process:
            with contextlib.suppress(psutil.Error), process.oneshot():
                stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                return sum(process.cpu_times()[:2]), process.memory_info().rss, stopped
        return None

    def _watch(self) -> None:
        # poll, not select: a trainer's descriptors can be past select's limit of 1024.
        news = select.poll()
        news.register(self._signals_fd, select.POLLIN)
        has_pidfd = self._process_fd >= 0
        if has_pidfd:
            news.register(self._process_fd, select.POLLIN)
        gone = False
        while not gone and not self._ring.words[layout.RETIRED]:
            ready = dict(news.poll(1000 * (_LOOK_SECONDS if has_pidfd else _LOOK_SECONDS_WITHOUT_PIDFD)))
            gone = self._process_fd in ready if has_pidfd else not self._is_running()
            if (self._signals_fd in ready or gone) and not self._read_signals():
                news.unregister(self._signals_fd)
                self._signals_fd = -1
        now = time.monotonic_ns()
        status = self._exit_status() if gone else None
        if status is not None and -status in _STOP_SIGNALS:
            self.stop_signal_ns = self.stop_signal_ns or now
        self.end = End(now, not gone, status, self.oom_kills())
        self.wake.set()
        time.sleep(LINGER_SECONDS)
        os._exit(0)

    def _read_signals(self) -> bool:
        """False once the pipe is closed."""
        if self._signals_fd < 0:
            return True
        try:
            data = os.read(self._signals_fd, 65_536)
        except BlockingIOError:
            return True
        now, left_at = time.monotonic_ns(), self._ring.words[layout.SIGNAL_UNREAD_NS]
        if any(mark in data for mark in _STOP_MARKS):
            # Once a signal is dated by the leaving, a launcher's second one must not move it.
            came_before_it_left = left_at > self._signals_read_ns or 0 < left_at == self.stop_signal_ns
            self.stop_signal_ns = left_at if came_before_it_left else now
        self._signals_read_ns = now
        return bool(data)

    def _is_running(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = self._process
            return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    def _exit_status(self) -> int | None:
        """From the zombie if its parent has not reaped it yet, else from a recent kernel's pidfd."""
        with contextlib.suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{self.pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
            # The kernel also shows 0 to those whom it will not tell.
            if fields[0] == "Z" and int(fields[49]):
                return os.waitstatus_to_exitcode(int(fields[49]))
        with contextlib.suppress(OSError, ValueError):
            answer = fcntl.ioctl(self._process_fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            known, status = _PIDFD_INFO.unpack(answer)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None
