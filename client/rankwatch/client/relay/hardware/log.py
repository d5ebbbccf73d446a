"""The latest hardware events of one relay, which any thread may write."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from rankwatch.common.limits import MAX_HARDWARE_EVENTS, MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.proto.hardware import HardwareKind
from rankwatch.proto.v1.ingest_pb2 import HardwareEvent, HardwareEvents

# Reading a link's counters asks the firmware of its GPU or NIC, and reading a state does not.
LOOKS_BETWEEN_COUNTERS = 5

# Repeats within this time are one event. So a counter that always creeps up stays one old event.
_COUNTER_GAP_NS = 300_000_000_000
_GAP_NS = 1_000_000_000
_COUNTERS = (HardwareKind.PORT_ERRORS, HardwareKind.NVLINK_ERRORS)


class Source(NamedTuple):
    device: str  # a GPU's UUID, or DEVICE:PORT
    gpu_index: int | None = None
    unused: bool = False  # nothing shows that the port has carried the job's traffic


class HardwareLog:
    def __init__(self) -> None:
        self.version = 0
        self._events: list[HardwareEvent] = []  # oldest first
        self._lock = threading.Lock()

    def read(self) -> tuple[int, HardwareEvents]:
        with self._lock:
            return self.version, HardwareEvents(events=self._events)

    def happened(
        self, kind: HardwareKind, source: Source, detail: str = "", xid: int = 0, count: int = 1
    ) -> None:
        new = _event(kind, source, detail, xid)
        with self._lock:
            last = self._last_like(new)
            if last and new.began_ns - last.last_ns < (_COUNTER_GAP_NS if kind in _COUNTERS else _GAP_NS):
                last.unused = new.unused
                last.last_ns, last.count = new.began_ns, min(last.count + count, 2**63)
            else:
                new.count = min(count, 2**63)
                self._append(new)
            self.version += 1

    def set_state(self, kind: HardwareKind, source: Source, holds: bool, detail: str = "") -> None:
        """For what lasts, such as a port that is down."""
        new = _event(kind, source, detail, 0)
        with self._lock:
            last = self._last_like(new)
            if last and last.ongoing and not holds:
                last.ongoing, last.last_ns = False, new.began_ns
            elif holds and not (last and last.ongoing):
                new.ongoing = True
                self._append(new)
            else:
                return
            self.version += 1

    def _last_like(self, new: HardwareEvent) -> HardwareEvent | None:
        key = new.kind, new.device, new.detail, new.xid
        return next((e for e in reversed(self._events) if (e.kind, e.device, e.detail, e.xid) == key), None)

    def _append(self, new: HardwareEvent) -> None:
        """Past the limit, the most frequent kind loses one, so that a flood hides nothing rarer."""
        events = self._events
        events.append(new)
        if len(events) > MAX_HARDWARE_EVENTS:
            sorts = [(each.kind, each.xid) for each in events]
            commonest = max(sorts, key=sorts.count)
            alike = [index for index, sort in enumerate(sorts) if sort == commonest]
            # What still lasts would come back at the next look, with a wrong date.
            del events[min(alike, key=lambda index: events[index].ongoing)]


def _event(kind: HardwareKind, source: Source, detail: str, xid: int) -> HardwareEvent:
    now = time.monotonic_ns()
    return HardwareEvent(
        kind=kind.value,
        device=printable(source.device, MAX_NAME_CHARS),
        gpu_index=source.gpu_index,
        unused=source.unused,
        detail=detail,
        xid=xid,
        count=1,
        began_ns=now,
        last_ns=now,
    )
