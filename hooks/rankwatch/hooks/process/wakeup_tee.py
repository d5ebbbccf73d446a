"""Copies what Python writes to its signal wakeup descriptor to both the relay and the job's event loop."""

from __future__ import annotations

import contextlib
import os

from rankwatch.common.process_state import is_readable
from rankwatch.hooks.process.threads import RLock, Thread

THREAD_NAME = "rankwatch-tee"

_STOP = b"\0"  # no signal has this number
_STOP_SECONDS = 1.0


class WakeupTee:
    """Its thread starts only once the job has a wakeup descriptor of its own."""

    def __init__(self, relays_fd: int) -> None:
        self.read_fd, self.write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.jobs_fd = -1
        self._relays_fd = relays_fd
        self._copy_fd = -1  # of the job's, whose number may be another file's by the time of a write
        self._lock = RLock()
        self._thread: Thread | None = None

    def forward_to(self, jobs_fd: int) -> None:
        """-1 for none."""
        with self._lock:
            if self._copy_fd >= 0:
                self._forward()
            self._close_copy()
            if jobs_fd >= 0:
                self._copy_fd = os.dup(jobs_fd)
                self._thread = self._thread or Thread(THREAD_NAME, self._run)
            self.jobs_fd = jobs_fd
            self._forward()

    def close(self) -> None:
        if self._thread and self._thread.is_alive():
            os.write(self.write_fd, _STOP)
            self._thread.join(_STOP_SECONDS)
            if self._thread.is_alive():
                return  # it would read from whatever file gets the descriptor's number next
        self._close_copy()
        os.close(self.read_fd)
        os.close(self.write_fd)

    def _run(self) -> None:
        while is_readable(None, self.read_fd):
            with self._lock:
                if _STOP in self._forward():
                    return

    def _forward(self) -> bytes:
        try:
            data = os.read(self.read_fd, 4_096)
        except BlockingIOError:
            return b""
        for fd in (self._relays_fd, self._copy_fd):
            with contextlib.suppress(OSError):
                os.write(fd, data.replace(_STOP, b""))
        return data

    def _close_copy(self) -> None:
        fd, self._copy_fd = self._copy_fd, -1
        if fd >= 0:
            os.close(fd)
