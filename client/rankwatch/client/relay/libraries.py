"""Finds from outside that the trainer uses NVSHMEM, as any C++ extension can."""

from __future__ import annotations

import contextlib
import math

from rankwatch.client.relay.threads import start_thread
from rankwatch.common.libraries import Library
from rankwatch.proto.v1.ingest_pb2 import Batch

# torch links NVSHMEM itself into every job, but only its initialisation loads one of these plugins.
_PLUGIN = b"/nvshmem_bootstrap_"
# Reading the maps takes a lock of the trainer's, so it is done once in each pause that is this long.
_QUIET_SECONDS = 1.0
# And this often while there is none, as when another thread keeps communicating.
_BUSY_SECONDS = 30.0


class MappedLibraries:
    def __init__(self, pid: int) -> None:
        self.is_reading = False
        self._pid = pid
        self._events = -1
        self._due_at: float | None = None
        self._read_at = -math.inf
        self._found = self._told = False

    def add_to(self, batch: Batch, events: int, now: float) -> None:
        """`events` is how many the rank has written."""
        if self._found:
            batch.blind_spots.extend(() if self._told else [Library.NVSHMEM.value])
            self._told = True
            return
        if events != self._events:
            self._events, self._due_at = events, min(now + _QUIET_SECONDS, self._read_at + _BUSY_SECONDS)
        if self._due_at is not None and now >= self._due_at and not self.is_reading:
            self._due_at, self._read_at, self.is_reading = None, now, True
            try:  # on a thread, since a trainer that hangs in a driver may hold that lock
                start_thread("rankwatch-maps", self._read)
            except RuntimeError:
                self.is_reading = False

    def _read(self) -> None:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/maps", "rb") as maps:
            self._found = any(_PLUGIN in line for line in maps)
        self.is_reading = False
