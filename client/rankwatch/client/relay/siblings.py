"""The processes that a launcher has started for the other ranks of this host."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

import psutil

from rankwatch.proto.ring import Ring

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_LOOK_NS = 900_000_000
_LONGEST_START_NS = 600_000_000_000
# On a busy host a start takes longer, but hardly more CPU time.
_CPU_MARGIN = 1.5
_INITIALISATION_LANE = 0


def find_sibling(rank: int) -> psutil.Process | None:
    found = [process for process, environment in _siblings() if environment.get("RANK") == str(rank)]
    return found[0] if found else None


def _siblings() -> Iterator[tuple[psutil.Process, Mapping[str, str]]]:
    """The oldest process of each rank. The later ones are its workers and its relay."""
    oldest: dict[object, tuple[float, psutil.Process, Mapping[str, str]]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and "python" in os.path.basename(process.exe()):
                environment = process.environ()
                rank, began = tuple(map(environment.get, _RANK_VARIABLES)), process.create_time()
                same_job = all(environment.get(name) == os.environ.get(name) for name in _JOB_VARIABLES)
                if same_job and any(rank) and (rank not in oldest or began < oldest[rank][0]):
                    oldest[rank] = began, process, environment
    oldest.pop(tuple(map(os.environ.get, _RANK_VARIABLES)), None)
    yield from ((process, environment) for _, process, environment in oldest.values())


class StartingSiblings:
    """Some launchers start the others only once rank 0 is ready. They then need as long as it did."""

    def __init__(self, trainer: psutil.Process, ring: Ring) -> None:
        """Raises psutil.Error."""
        self._ring = ring
        self._began_ns, self._looked_ns = time.monotonic_ns(), 0
        self._own_seconds = psutil.Process().create_time() - trainer.create_time()
        self._own_cpu_seconds = sum(trainer.cpu_times()[:2])
        self._trainers_start = trainer.create_time()
        self._cpu_seconds: dict[int, float] = {}
        self._seen_ns = 0

    def last_seen_ns(self) -> int:
        now = time.monotonic_ns()
        is_initialising = self._ring.counters(_INITIALISATION_LANE) == (1, 1)
        if is_initialising and now - self._looked_ns >= _LOOK_NS and now - self._began_ns < _LONGEST_START_NS:
            self._looked_ns, before, self._cpu_seconds = now, self._cpu_seconds, {}
            for process, _ in _siblings():
                with contextlib.suppress(psutil.Error):
                    self._seen_ns = now if self._is_starting(process, before) else self._seen_ns
        return self._seen_ns

    def _is_starting(self, process: psutil.Process, before: Mapping[int, float]) -> bool:
        cpu_seconds = self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        is_busy = cpu_seconds - before.get(process.pid, 0.0) >= 0.05 or process.status() == "disk-sleep"
        now = self._trainers_start + self._own_seconds + (self._looked_ns - self._began_ns) / 1e9
        # Those that start later also start all at once, and slow each other down.
        later_by = min(max(process.create_time() - self._trainers_start, 0.0), self._own_seconds)
        is_young = now - process.create_time() < self._own_seconds + later_by
        return is_young or (is_busy and cpu_seconds < _CPU_MARGIN * self._own_cpu_seconds)
