"""The hooks' threads, and what they share with the job's. The hooks use these in the place of `threading`'s.

They are the operating system's own, also under gevent, where a greenlet would stand still for as long as the
job is in a collective. `threading` does not know of them, so nor do its tracers or a job that joins them all.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from rankwatch.common.unpatched import unpatched
from rankwatch.hooks.process.prctl import name_this_thread

_thread = unpatched("_thread")

RLock: Callable[[], threading.RLock] = _thread.RLock  # noqa: TID251
get_ident: Callable[[], int] = _thread.get_ident
local: Callable[[], threading.local] = _thread._local

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGSYS}


class Event:
    """Once set, it stays so."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = _thread.allocate_lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        was_set, self._is_set = self._is_set, True
        if not was_set:
            self._gate.release()

    def wait(self, timeout: float, /) -> bool:
        if not self._is_set and self._gate.acquire(timeout=timeout):
            self._gate.release()  # for the next that waits
        return self._is_set


class Thread:
    """Starts at once, and never holds up the interpreter's exit. `work` must contain its own errors."""

    def __init__(self, name: str, work: Callable[[], object]) -> None:
        self._pid = os.getpid()
        self._ident = 0
        self._ended = Event()
        _thread.start_new_thread(self._run, (name, [work]))

    def is_alive(self) -> bool:
        return not self._ended.is_set() and self._pid == os.getpid()

    def join(self, timeout: float) -> None:
        """Returns at once on the thread itself, and in a fork, which has no copy of it."""
        if self.is_alive() and self._ident != get_ident():
            self._ended.wait(timeout)

    def _run(self, name: str, work: list[Callable[[], object]]) -> None:
        """`work` is taken out of its list, so that what it holds is freed before `join` returns."""
        try:
            self._ident = get_ident()
            # A signal is the job's: one that it has blocked must stay pending, and any other must wake it.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            name_this_thread(name)
            work.pop()()
        finally:
            self._ended.set()
