"""CUDA events that are recorded just before an operation, and show whether the GPU has reached it.

An operation that is timed has a stopwatch in place of a marker, whose start serves as one. The thread that
issues an operation only records, and the observer's thread only reads.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator
from ctypes import c_void_p

from rankwatch.hooks.backends.cuda_runtime import CudaError, runtime
from rankwatch.hooks.backends.marker_table import (
    FREE,
    MAX_MARKERS,
    MAX_STOPWATCHES,
    RUNNING,
    STOPPED,
    Table,
    place_of,
)
from rankwatch.hooks.compat import torch_internals


class Markers:
    """Kept for the life of the process, since a thread of an earlier run may still be writing."""

    def __init__(self, device: int) -> None:
        cuda = runtime()
        functions = cuda.is_capturing, cuda.create_event, cuda.record_event, cuda.clear_error
        pointers = (ctypes.cast(each, c_void_p) for each in (torch_internals.stream_getter(), *functions))
        self.table = Table(*pointers, device)
        self.device = device
        self._markers, self._stopwatches = itertools.count(), itertools.count()

    def clear(self) -> None:
        for column in (self.table.keys, self.table.states):
            ctypes.memset(column, 0, ctypes.sizeof(column))

    def mark(self, key: int, weight: int) -> int | None:
        """With a weight it starts a stopwatch if one is free, and returns its place."""
        table, cuda = self.table, runtime()
        if table.is_broken:
            return None
        watch = next(self._stopwatches) % MAX_STOPWATCHES if weight else None
        watch = None if watch is None or table.states[watch] != FREE else watch
        at = next(self._markers) % MAX_MARKERS if watch is None else MAX_MARKERS + watch
        try:
            with cuda.current_stream(self.device) as stream:
                if stream is None:
                    return None
                table.keys[at] = 0
                if watch is None:
                    table.events[at] = cuda.record(table.events[at], stream)
                else:
                    table.states[watch], table.weights[watch] = RUNNING, weight
                    table.events[at] = cuda.record(table.events[at], stream, flags=0)
                table.keys[at] = key
        except CudaError:
            table.is_broken = True
            return None
        return watch

    def stop(self, watch: int, state: int) -> bool:
        """On the current stream. False if its duration will never be read."""
        table, cuda = self.table, runtime()
        try:
            with cuda.current_stream(self.device) as stream:
                if stream is not None:
                    table.ends[watch] = cuda.record(table.ends[watch], stream, flags=0)
                table.states[watch] = FREE if stream is None else state
        except CudaError:
            table.is_broken = True
            return False
        return stream is not None

    def drop(self, watch: int) -> None:
        self.table.states[watch] = FREE

    # On the observer's thread.

    def places(self) -> dict[int, int]:
        return dict(zip(self.table.keys[:], itertools.count(), strict=False))

    def is_reached(self, key: int, at: int) -> bool | None:
        """None if the marker has gone to a later operation."""
        reached = runtime().has_happened(self.table.events[at])
        return reached if self.table.keys[at] == key else None

    def take_durations(self) -> Iterator[tuple[int, int, int, int]]:
        """Key, nanoseconds, weight and state.

        A lane's operations end in order, so few queries are in vain.
        """
        table, unfinished = self.table, set()
        stopped = (watch for watch, state in enumerate(bytes(table.states)) if state >= STOPPED)
        for key, watch in sorted((table.keys[MAX_MARKERS + watch], watch) for watch in stopped):
            if (lane := place_of(key)[0]) in unfinished:
                continue
            elapsed = runtime().nanoseconds_between(table.events[MAX_MARKERS + watch], table.ends[watch])
            if elapsed is None:
                unfinished.add(lane)
            else:
                yield key, elapsed, table.weights[watch], table.states[watch]
                table.states[watch] = FREE
