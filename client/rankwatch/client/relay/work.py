"""Tells whether a trainer that does not communicate is at work all the same."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from rankwatch.client.relay.motion import MotionWatcher
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

MAX_DESCENDANTS = 256

# Far more than polling for a lock or a flag takes, and far less than a starved process gets.
_BUSY_SHARE = 0.1
_BUSY_BYTES_PER_SECOND = 256 * 1024
# Nobody looks while there is no sidecar.
_UNSEEN_NS = 3_000_000_000


class _Sample(NamedTuple):
    cpu_seconds: float
    descendants_cpu_seconds: float
    transferred_bytes: int
    resident_bytes: int


class WorkMeter:
    def __init__(self, process: psutil.Process, ring: Ring) -> None:
        self._process = process
        self._words = ring.words
        self._worked_ns = self._looked_ns = time.monotonic_ns()
        self._recorded = 0, 0
        self._motion = MotionWatcher(process.pid, ring)
        self._sample: _Sample | None = None

    def worked_ns(self) -> int:
        """Raises psutil.Error. A rank that communicates or steps is not looked at further."""
        since, self._looked_ns = self._looked_ns, time.monotonic_ns()
        before, self._recorded = (
            self._recorded,
            (self._words[layout.EVENTS_HEAD], self._words[layout.OPTIMIZER_STEPS]),
        )
        may_have_worked = self._sample is None and self._looked_ns - since > _UNSEEN_NS
        if before != self._recorded or may_have_worked:
            self._worked_ns, self._sample = self._looked_ns, None
            self._motion.forget()
            return self._worked_ns
        earlier, self._sample = self._sample, self._take_sample()
        if earlier and self._has_worked(earlier, self._sample, since):
            self._worked_ns = self._looked_ns
        return self._worked_ns

    def _has_worked(self, before: _Sample, now: _Sample, since_ns: int) -> bool:
        seconds = (self._looked_ns - since_ns) / 1e9
        cpu, descendants_cpu, transferred, grown = (
            (b - a) / seconds for a, b in zip(before, now, strict=True)
        )
        is_busy = cpu >= _BUSY_SHARE
        if descendants_cpu >= _BUSY_SHARE or max(transferred, grown * is_busy) >= _BUSY_BYTES_PER_SECOND:
            self._motion.forget()
            return True
        return is_busy and self._motion.is_computing()  # a spinning wait is busy too

    def _take_sample(self) -> _Sample:
        process, transferred = self._process, 0
        times = process.cpu_times()
        others = times.children_user + times.children_system
        family = _descendants(process)
        for each in family:
            with contextlib.suppress(psutil.Error):
                others += sum(each.cpu_times()[:4])
        for each in [process, *family]:
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every kernel counts it
                counters = each.io_counters()
                transferred += counters.read_chars + counters.write_chars + counters.read_bytes
        return _Sample(times.user + times.system, others, transferred, process.memory_info().rss)


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    """Less relays, which a trainer that is PID 1 has as children. psutil's way reads all of /proc."""
    found, index = [process], 0
    while index < len(found) <= MAX_DESCENDANTS:
        for listing in Path(f"/proc/{found[index].pid}/task").glob("*/children"):
            with contextlib.suppress(OSError, psutil.Error):
                children = (psutil.Process(int(pid)) for pid in listing.read_text().split())
                found += (child for child in children if child.name() != "rankwatch-relay")
        index += 1
    return found[1 : MAX_DESCENDANTS + 1]
