"""Tells a busy trainer that computes from one that spins, by where its threads are at each look."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankwatch.client.relay.loops import Place, empty_loop_at

# A loop through no more places than this, with no new one for this long, is taken for a spinning wait.
_FEW_PLACES = 8
_TIGHT_LOOP_SECONDS = 300.0
_STANDING_SECONDS = 1.0
# Polling for a file or a key spends 10% or more in the kernel. Computing spends its share on page faults.
_KERNEL_SHARE = 0.05
_PAGE_FAULT_SECONDS = 20e-6
# A host that waits for its GPU spins on one core.
_SPINNING_CORES = 1.5

_SYNCHRONISES = re.compile(r"synchronize\(|\.(item|cpu|cuda|to|tolist|numpy|nonzero|copy_)\(")


class CpuUse(NamedTuple):
    user_seconds: float
    kernel_seconds: float
    page_faults: int
    # Of the main thread, which has neither while it stays in one call that spins.
    faults_and_waits: int = 0
    main_seconds: float = 0.0


class Motion:
    """A stretch in which a rank is busy with no other sign of work. It computes until shown to spin."""

    def __init__(self, now: float, has_gpu: bool = False) -> None:
        self.varied_at = now
        self.spins = self.awaits_gpu = self.has_varied = False
        self._has_gpu = has_gpu
        self._places: set[Place] = set()
        self._visited: set[Place] = set()
        self._standing_since: tuple[float, CpuUse] | None = None

    def is_computing(self, now: float) -> bool:
        return not self.spins and now - self.varied_at < _TIGHT_LOOP_SECONDS

    def add_look(self, places: list[Place], use: CpuUse, now: float, callers: Sequence[Place] = ()) -> None:
        """Each thread's innermost place, the training thread's first. With none, nothing speaks against work.

        `callers` are the places that led to the first.
        """
        if not places:
            self.varied_at, self.spins, self.awaits_gpu = now, False, False
            return
        empty_loop = next(filter(None, map(empty_loop_at, (places[0], *callers))), None)
        before, self._places = self._places, {empty_loop or places[0], *places[1:]}
        if before and (new := self._places - before - self._visited):
            self._visited = self._visited | new if len(self._visited) + len(new) <= _FEW_PLACES else set()
            self.varied_at, self.has_varied = now, True
        if self._places != before or self._standing_since is None:
            self._standing_since = now, use
        since, use_then = self._standing_since
        stands = now - since >= _STANDING_SECONDS
        self.awaits_gpu = stands and self._has_gpu and _awaits_gpu(places[0], use_then, use, now - since)
        self.spins = self.awaits_gpu or (stands and (bool(empty_loop) or _is_polling(use_then, use)))


def cpu_use(pid: int) -> CpuUse:
    process, thread = (
        Path(folder, "stat").read_bytes().rpartition(b")")[2].split()
        for folder in (f"/proc/{pid}", f"/proc/{pid}/task/{pid}")
    )
    waits = re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes())
    tick = 1 / os.sysconf("SC_CLK_TCK")
    return CpuUse(
        int(process[11]) * tick,
        int(process[12]) * tick,
        int(process[7]),
        int(thread[7]) + int(waits[1] if waits else 0),
        (int(thread[11]) + int(thread[12])) * tick,
    )


def _awaits_gpu(place: Place, before: CpuUse, now: CpuUse, seconds: float) -> bool:
    """An evaluation is mostly at such a line too, but going round its loop takes page faults or waits."""
    user, kernel, _, faults_and_waits, main_seconds = (b - a for a, b in zip(before, now, strict=True))
    may_synchronise = "/torch/" in place.file or _SYNCHRONISES.search(linecache.getline(*place))
    is_in_one_call = main_seconds > 0 and not faults_and_waits and user + kernel < _SPINNING_CORES * seconds
    return bool(may_synchronise) and is_in_one_call


def _is_polling(before: CpuUse, now: CpuUse) -> bool:
    user, kernel, faults, *_ = (b - a for a, b in zip(before, now, strict=True))
    return kernel - _PAGE_FAULT_SECONDS * faults > _KERNEL_SHARE * (kernel + user)
