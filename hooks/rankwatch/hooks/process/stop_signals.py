"""Lets the relay hear that this process was told to stop, so that a cancelled job blames nobody.

The relay cannot always tell afterwards which signal ended the trainer. A Python handler would not do either:
it runs only once the main thread leaves its collective. Both means used here write to a pipe from C, inside
the signal, and leave what the signal then does unchanged.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
from typing import Any

from rankwatch.common.process_state import is_readable
from rankwatch.hooks.compat.patches import Function, Patches
from rankwatch.hooks.process.wakeup_tee import WakeupTee

# Asks the kernel, which also knows of handlers that C code has set. None for the default action.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class StopSignals:
    def __init__(self) -> None:
        # The read end stays open here too, so that a write can never meet a broken pipe.
        self.read_fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._tee = WakeupTee(self._write_fd)
        self.unforwarded_fd = self._tee.read_fd
        self._has_wakeup = self._closed = False
        self._our_handler: int | None = None  # faulthandler's, while that writes to our pipe
        self._register = faulthandler.register
        self._set_wakeup_fd = signal.set_wakeup_fd
        self._patches = Patches()
        self._patches.wrap(signal, "set_wakeup_fd", self._sharing_the_wakeup_fd)
        self._patches.wrap(signal, "signal", self._yielding_sigterm)
        self._patches.wrap(faulthandler, "register", self._yielding_sigterm)

    def listen(self) -> None:
        # For signals with a Python handler, now or later.
        with contextlib.suppress(ValueError):  # not on the main thread
            if not self._has_wakeup:
                self._take_wakeup_fd(self._set_wakeup_fd(self._tee.write_fd))
        self._hear_unhandled_sigterm()

    def has_unread(self) -> bool:
        return is_readable(0, self.unforwarded_fd) or is_readable(0, self.read_fd)

    def return_wakeup_fd(self) -> None:
        """To the job, before the thread that forwards to it ends."""
        with contextlib.suppress(ValueError):
            if self._has_wakeup and self._tee.jobs_fd >= 0:
                self._release_wakeup_fd()

    def close(self) -> None:
        self._closed = True
        self._patches.undo()
        self._release_sigterm()
        with contextlib.suppress(ValueError):
            if self._has_wakeup:
                self._release_wakeup_fd()
        if not self._has_wakeup:
            self._tee.close()
            if self._our_handler is None:
                os.close(self.read_fd)
                os.close(self._write_fd)

    def _take_wakeup_fd(self, jobs_fd: int) -> None:
        """A process has only one, and asyncio wants it too."""
        try:
            self._tee.forward_to(jobs_fd)
        except (OSError, RuntimeError):  # out of descriptors or threads, so the job's use comes first
            self._set_wakeup_fd(jobs_fd)
            self._has_wakeup = False
        else:
            self._set_wakeup_fd(
                self._tee.write_fd if jobs_fd >= 0 else self._write_fd, warn_on_full_buffer=False
            )
            self._has_wakeup = True

    def _release_wakeup_fd(self) -> None:
        self._set_wakeup_fd(self._as_the_job_set_it(self._set_wakeup_fd(-1)))
        self._has_wakeup = False

    def _as_the_job_set_it(self, wakeup_fd: int) -> int:
        return {self._write_fd: -1, self._tee.write_fd: self._tee.jobs_fd}.get(wakeup_fd, wakeup_fd)

    def _sharing_the_wakeup_fd(self, original: Function) -> Function:
        @functools.wraps(original)
        def set_wakeup_fd(fd: int, /, **options: Any) -> Any:
            previous = original(fd, **options)
            if not self._closed:
                previous = self._as_the_job_set_it(previous)
                self._take_wakeup_fd(self._as_the_job_set_it(fd))
            return previous

        return set_wakeup_fd

    def _yielding_sigterm(self, original: Function) -> Function:
        """faulthandler has one entry for a signal. While ours is there, the job's would have no effect."""

        @functools.wraps(original)
        def set_handler(*args: Any, **kwargs: Any) -> Any:
            number = args[0] if args else kwargs.get("signalnum", kwargs.get("signum"))
            if number != signal.SIGTERM or self._closed:
                return original(*args, **kwargs)
            self._release_sigterm()
            try:
                return original(*args, **kwargs)
            finally:
                self._hear_unhandled_sigterm()

        return set_handler

    def _hear_unhandled_sigterm(self) -> None:
        """faulthandler writes a stack, and then lets the signal kill."""
        if _handler_of(signal.SIGTERM) is None:
            faulthandler.unregister(signal.SIGTERM)
            self._register(signal.SIGTERM, self._write_fd, all_threads=False, chain=True)
            self._our_handler = _handler_of(signal.SIGTERM)

    def _release_sigterm(self) -> None:
        """Unregistering restores the default action, which must not replace a handler that C code has set."""
        if self._our_handler and _handler_of(signal.SIGTERM) in (self._our_handler, None):
            faulthandler.unregister(signal.SIGTERM)
            self._our_handler = None
