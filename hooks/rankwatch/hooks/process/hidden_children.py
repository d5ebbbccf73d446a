"""Hides relays from a trainer that is PID 1, of which every process in its container is a descendant.

Its loop of `os.wait()` would otherwise never end, since a relay stays for as long as its trainer.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwatch.hooks.compat.patches import Function, Patches

_POLL_SECONDS = 0.01
# Another thread may reap the last child. Listing processes costs too much to do at every poll.
_LISTING_SECONDS = 1.0


class HiddenChildren:
    """Its wrappers stay for good, since a relay outlives `uninstall()` for a moment."""

    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._patches: Patches | None = None
        self._wait4 = os.wait4

    def add(self, pid: int) -> None:
        self._reap()
        self._pids.add(pid)
        if self._patches is None:
            self._patches = Patches()
            os.register_at_fork(after_in_child=self._pids.clear)
            self._patches.wrap(os, "waitid", self._waitid)
            self._patches.wrap(os, "waitpid", self._by_pid)
            self._patches.wrap(os, "wait4", self._by_pid)
            self._patches.wrap(os, "wait3", lambda _: lambda options: os.wait4(-1, options))
            self._patches.wrap(os, "wait", lambda _: lambda: os.waitpid(-1, 0))

    def _by_pid(self, original: Function) -> Function:
        @functools.wraps(original)
        def wait(pid: int, options: int) -> Any:
            return (
                self._any_child(functools.partial(original, pid), options)
                if pid == -1
                else original(pid, options)
            )

        return wait

    def _waitid(self, original: Function) -> Function:
        @functools.wraps(original)
        def waitid(idtype: int, number: int, options: int, /) -> Any:
            call = functools.partial(original, idtype, number)
            return self._any_child(call, options) if idtype == os.P_ALL else call(options)

        return waitid

    def _any_child(self, call: Callable[[int], Any], options: int) -> Any:
        """Every such call's result begins with the child's pid, or is None."""
        list_at = 0.0
        while self._reap():
            found = call(options | os.WNOHANG)
            pid = found[0] if found else 0
            if pid and pid not in self._pids:
                return found
            if not pid and time.monotonic() >= list_at:
                if _children() <= self._pids:
                    raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
                list_at = time.monotonic() + _LISTING_SECONDS
            if not pid and options & os.WNOHANG:
                return found
            time.sleep(_POLL_SECONDS)
        return call(options)

    def _reap(self) -> bool:
        """True if a relay is left."""
        for pid in list(self._pids):
            with contextlib.suppress(ChildProcessError):
                if not self._wait4(pid, os.WNOHANG)[0]:
                    continue
            self._pids.discard(pid)
        return bool(self._pids)


def _children() -> set[int]:
    """As this process numbers them, which is not always as /proc does."""
    own, found = os.readlink("/proc/self"), set()
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            fields = dict(line.partition(":")[::2] for line in path.read_text(errors="replace").split("\n"))
            if fields["PPid"].strip() == own:
                found.add(int(fields.get("NSpid", path.parent.name).split()[-1]))
    return found


HIDDEN_CHILDREN = HiddenChildren()
