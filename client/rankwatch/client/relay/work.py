"""Tells whether a trainer that does not communicate is at work all the same."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from rankwatch.client.relay.demand import Demand
from rankwatch.client.relay.lulls import LullWatcher
from rankwatch.client.relay.motion import Motion, cpu_use

MAX_DESCENDANTS = 256

# Far more than polling for a lock or a flag takes, and far less than a starved process gets.
_BUSY_SHARE = 0.1
_COMPUTING_SHARE = 0.3
_BUSY_BYTES_PER_SECOND = 256 * 1024
# Nobody looks while there is no sidecar.
_UNSEEN_NS = 3_000_000_000


class _Sample(NamedTuple):
    cpu_seconds: float
    training_cpu_seconds: float  # of the main thread, or of all if another trains
    descendants_cpu_seconds: float
    transferred_bytes: int
    resident_bytes: int


class WorkMeter:
    def __init__(self, process: psutil.Process, lulls: LullWatcher) -> None:
        self.moves_data = False
        self._process = process
        self._lulls = lulls
        self._looked_ns = time.monotonic_ns()
        self._moved_ns = self._worked_ns = self._computed_ns = self._woke_ns = lulls.calls.moved_ns
        self._sample: _Sample | None = None
        self._demand, self._grown = Demand(), 0.0
        self._main_thread: object = None

    def worked_ns(self) -> int:
        """Raises psutil.Error. A rank that communicates or steps is not looked at further.

        Work is dated at the earliest that it can have ended, so that a hang after it is found no later.
        """
        since, self._looked_ns = self._looked_ns, time.monotonic_ns()
        before, self._moved_ns = self._moved_ns, self._lulls.calls.moved_ns
        may_have_worked = self._sample is None and self._looked_ns - since > _UNSEEN_NS
        if before != self._moved_ns or may_have_worked:
            self._worked_ns = self._woke_ns = self._looked_ns if may_have_worked else self._moved_ns
            self._sample, self._main_thread, self.moves_data = None, None, False
            self._demand, self._grown = Demand(), 0.0
            return self._worked_ns
        family = _descendants(self._process)
        earlier, self._sample = self._sample, self._take_sample(family)
        if earlier:
            self._note_work(earlier, self._sample, since, [each.pid for each in (self._process, *family)])
        return min(max(self._worked_ns, self._computed_ns), self._awake_until_ns(since))

    def _note_work(self, before: _Sample, now: _Sample, since_ns: int, pids: list[int]) -> None:
        at, seconds, lull = self._looked_ns / 1e9, (self._looked_ns - since_ns) / 1e9, self._lulls.lull
        cpu, training_cpu, descendants_cpu, transferred, grown = (
            (b - a) / seconds for a, b in zip(before, now, strict=True)
        )
        # A thread or child that only logs or monitors is not what a blocked training thread waits for.
        if not self._demand.is_high(pids, seconds, cpu + descendants_cpu):
            cpu, descendants_cpu = training_cpu, 0.0
        is_busy = cpu >= _BUSY_SHARE
        # Memory grows once for many reasons, such as the hooks' first look at their stacks.
        grown, self._grown = min(grown, self._grown), grown
        moves_data = max(transferred, grown * is_busy) >= _BUSY_BYTES_PER_SECOND
        if descendants_cpu >= _BUSY_SHARE or moves_data:
            self._worked_ns = since_ns
            self.moves_data = moves_data and max(cpu, descendants_cpu) < _COMPUTING_SHARE
            if lull:
                lull.motion, lull.busy_at = None, at
        elif is_busy and lull:  # as a spinning wait is too
            motion = lull.motion = lull.motion or Motion(since_ns / 1e9, self._lulls.calls.has_gpu)
            lull.busy_at, self.moves_data = at, False
            if motion.is_computing(at):
                self._computed_ns = since_ns
            elif motion.spins:
                self._computed_ns = min(self._computed_ns, int(motion.varied_at * 1e9) * motion.has_varied)

    def _awake_until_ns(self, since_ns: int) -> int:
        """A main thread in one long sleep awaits no other thread or process, so their work is not its own."""
        lull, before = self._lulls.lull, self._main_thread
        with contextlib.suppress(OSError):
            self._main_thread = cpu_use(self._process.pid)[-2:]
        if before is not None and before != self._main_thread:
            self._woke_ns = since_ns
        return self._woke_ns if lull and lull.asleep_ns > self._woke_ns else self._looked_ns

    def _take_sample(self, family: list[psutil.Process]) -> _Sample:
        process, transferred = self._process, 0
        times = process.cpu_times()
        others = times.children_user + times.children_system
        for each in family:
            with contextlib.suppress(psutil.Error):
                others += sum(each.cpu_times()[:4])
        for each in [process, *family]:
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every kernel counts it
                counters = each.io_counters()
                transferred += counters.read_chars + counters.write_chars + counters.read_bytes
        own = training = times.user + times.system
        if self._lulls.calls.thread == "MainThread":
            with contextlib.suppress(OSError):
                training = cpu_use(process.pid).main_seconds
        return _Sample(own, training, others, transferred, process.memory_info().rss)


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
