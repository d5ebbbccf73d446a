"""Chooses the collectives that are timed on the GPU, and finds the ends of the asynchronous ones."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rankwatch.hooks.backends.cuda_runtime import runtime
from rankwatch.hooks.backends.marker_table import MAX_STORAGES, STOPPED_ASIDE
from rankwatch.hooks.backends.markers import Markers
from rankwatch.proto.limits import MAX_LANES_PER_RANK
from rankwatch.proto.ring import Ring

# Shared among a rank's busy groups.
TIMED_PER_SECOND = 128
FEWEST_TIMED_PER_SECOND = 8
# Timing one that is asynchronous takes a wait on another stream, and holds its buffers.
ASYNCHRONOUS_RARITY = 4

_RATE_SECONDS = 4.0

# By lane: one in this many is timed. The native tap reads it, so it is never freed.
PERIODS = (ctypes.c_uint32 * MAX_LANES_PER_RANK)()
# By lane and device, and kept for the next run: torch's allocator may yet record events on them.
_side_streams: dict[tuple[int, int], Any] = {}


class Sampling:
    """Periods are powers of two, so a rank that times fewer collectives times some of the same ones."""

    def __init__(self, ring: Ring, fixed_period: int) -> None:
        self._ring = ring
        self._fixed_period = fixed_period
        self._lanes: dict[int, tuple[int, float]] = {}  # the count when last read, and the rate
        self._adjusted_at = 0.0

    def rarity(self, synchronous: bool) -> int:
        """What a lane's period is multiplied by."""
        return 1 if synchronous or self._fixed_period else ASYNCHRONOUS_RARITY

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


class AsynchronousEnds:
    """They show only to a stream that waits for them, and that wait changes when their tensors are freed.

    The first backend then tells the allocator of one more stream, and NCCL2 lets go of the inputs. So only
    collectives on long-lived buffers are timed, such as DDP's, and those are held until the end is read.
    """

    def __init__(self) -> None:
        self._seen: set[StorageWeakRef] = set()
        self._held: dict[int, Sequence[torch.Tensor]] = {}

    def are_long_lived(self, tensors: Iterable[torch.Tensor]) -> bool:
        storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}
        known = storages <= self._seen
        if len(self._seen) > MAX_STORAGES:
            self._seen = {each for each in list(self._seen)[: MAX_STORAGES // 2] if not each.expired()}
        self._seen |= storages
        return known

    def hold(self, key: int, tensors: Sequence[torch.Tensor]) -> None:
        self._held[key] = tensors

    def let_go(self, key: int) -> None:
        self._held.pop(key, None)

    def let_go_of_all(self) -> None:
        self._held.clear()


def stop_aside(markers: Markers, watch: int, lane: int, work: Any, by_future: bool) -> bool:
    """The first backend's `wait` would let go of the inputs, and its future is ready at once."""
    future = work.get_future() if by_future else None
    if future and not future.done():
        markers.drop(watch)
        return False
    # Entering a stream of another device would otherwise make a context on the current one.
    with torch.cuda.device(markers.device), torch.cuda.stream(_side_stream(lane, markers.device)):
        (future or work).wait()
        return markers.stop(watch, STOPPED_ASIDE)


def side_stream_id(lane: int, device: int) -> int | None:
    """None until a collective of the lane has been timed there."""
    return int(_side_streams[lane, device].stream_id) if (lane, device) in _side_streams else None


def _side_stream(lane: int, device: int) -> Any:
    """Not from torch's pool, whose 32 streams are handed out in turn: a wait there could hold up NCCL's."""
    if (lane, device) not in _side_streams:
        _side_streams[lane, device] = torch.cuda.ExternalStream(runtime().new_stream(), device)
    return _side_streams[lane, device]
