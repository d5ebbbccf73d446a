"""Tells threads that work from those that wake now and then, also on a host that has too few cores."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path

_WINDOW_SECONDS = 4.0
_WORKING_CORES = 0.5


class Demand:
    """The cores that some processes have lately run on or queued for."""

    def __init__(self) -> None:
        self._queued_ns: dict[str, int] = {}  # by thread
        self._recent: deque[tuple[float, float]] = deque()  # seconds, and core seconds in them

    def is_high(self, pids: Iterable[int], seconds: float, cores: float) -> bool:
        """`cores` ran in the `seconds` since the last call. True if the kernel does not count queueing."""
        before, self._queued_ns = self._queued_ns, _queued_ns(pids)
        queued = sum(max(each - before.get(thread, 0), 0) for thread, each in self._queued_ns.items())
        if not before:
            return True
        self._recent.append((seconds, cores * seconds + queued / 1e9))
        while sum(each for each, _ in self._recent) - self._recent[0][0] >= _WINDOW_SECONDS:
            self._recent.popleft()
        span, wanted = map(sum, zip(*self._recent, strict=True))
        return not any(self._queued_ns.values()) or wanted >= _WORKING_CORES * span


def _queued_ns(pids: Iterable[int]) -> dict[str, int]:
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    found[thread.name] = int((thread / "schedstat").read_bytes().split()[1])
    return found
