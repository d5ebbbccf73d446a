"""Reads the hardware events that a relay sends."""

from __future__ import annotations

from collections.abc import Callable

from rankwatch.common.limits import MAX_HARDWARE_EVENTS
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.totals import RankTotals
from rankwatch.daemon.sources.validation import require, within
from rankwatch.diagnosis.model.hardware import HardwareEvent
from rankwatch.diagnosis.model.snapshot import Rank
from rankwatch.proto.hardware import HardwareKind
from rankwatch.proto.v1 import ingest_pb2 as ingest

_KINDS = {kind.value for kind in HardwareKind}


def apply_hardware(
    rank: Rank, totals: RankTotals, told: ingest.HardwareEvents, time_of: Callable[[int], float]
) -> None:
    within(len(told.events), MAX_HARDWARE_EVENTS, "hardware events of one rank")
    for each in told.events:
        require(each.kind in _KINDS, "a hardware event has no known kind")
        totals.hardware_events[each.kind] += each.began_ns > totals.hardware_counted_until_ns
    totals.hardware_counted_until_ns = max(
        [totals.hardware_counted_until_ns, *(e.began_ns for e in told.events)]
    )
    # In place, since a joint view's copy of the rank shares the list.
    rank.hardware[:] = (
        HardwareEvent(
            kind=HardwareKind(each.kind),
            device=short(each.device),
            began_at=time_of(each.began_ns),
            last_at=time_of(each.last_ns),
            ongoing=each.ongoing,
            gpu_index=each.gpu_index if each.HasField("gpu_index") else None,
            xid=each.xid,
            detail=short(each.detail),
            count=each.count,
            unused=each.unused,
        )
        for each in told.events
    )
