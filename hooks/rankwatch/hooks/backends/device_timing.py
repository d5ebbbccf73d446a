"""Chooses the collectives that are timed on the GPU."""

from __future__ import annotations

import ctypes
import math
import os

from rankwatch.common.limits import MAX_LANES_PER_RANK
from rankwatch.proto.ring import Ring

# Shared among a rank's busy groups.
TIMED_PER_SECOND = 128
FEWEST_TIMED_PER_SECOND = 8

_RATE_SECONDS = 4.0

# By lane: one in this many is timed. The native tap reads it, so it is never freed.
PERIODS = (ctypes.c_uint32 * MAX_LANES_PER_RANK)()


def has_one_hardware_queue() -> bool:
    """As Megatron runs. A timed event then holds up every stream, which ends the overlap with compute."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip().lstrip("+0") == "1"


class Sampling:
    """Periods are powers of two, so a rank that times fewer collectives times some of the same ones."""

    def __init__(self, ring: Ring, fixed_period: int) -> None:
        self._ring = ring
        self._fixed_period = fixed_period
        self._lanes: dict[int, tuple[int, float]] = {}  # the count when last read, and the rate
        self._adjusted_at = 0.0

    def add(self, lane: int) -> None:
        if lane not in self._lanes:
            self._lanes[lane], PERIODS[lane] = (self._ring.counters(lane)[0], 0.0), self._fixed_period or 1

    def adjust(self, now: float) -> None:
        fading, self._adjusted_at = math.exp((self._adjusted_at - now) / _RATE_SECONDS), now
        for lane, (before, rate) in () if self._fixed_period else list(self._lanes.items()):
            count = self._ring.counters(lane)[0]
            self._lanes[lane] = count, rate * fading + max(count - before, 0) / _RATE_SECONDS
        rates = {lane: rate for lane, (_, rate) in list(self._lanes.items()) if rate > 1}
        share = max(TIMED_PER_SECOND / max(len(rates), 1), FEWEST_TIMED_PER_SECOND)
        for lane, rate in rates.items():
            PERIODS[lane] = 2 ** max(math.ceil(math.log2(rate / share)), 0)
