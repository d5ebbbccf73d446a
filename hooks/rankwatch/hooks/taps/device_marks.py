"""Decides which CUDA events an operation gets, and records them for the calls that Python follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rankwatch.hooks.backends.completion import Operation
from rankwatch.hooks.backends.device_observer import DeviceObserver
from rankwatch.hooks.backends.device_timing import PERIODS, stop_aside
from rankwatch.hooks.backends.groups import Backend
from rankwatch.hooks.backends.marker_table import STOPPED, key_of
from rankwatch.hooks.backends.markers import Markers
from rankwatch.hooks.taps.calls import CallReader
from rankwatch.proto.sampling import is_sampled


class Plan(NamedTuple):
    """What holds for every call like this one."""

    markers: Markers
    rarity: int  # times its lane's period, one in how many is timed. 0 for none
    synchronous: bool


class Stopwatch(NamedTuple):
    place: int
    buffers: Sequence[torch.Tensor]


def plan_for(
    observer: DeviceObserver, device: int, reader: CallReader, args: Sequence[Any], backend: Backend
) -> Plan | None:
    if (markers := observer.markers(device)) is None:
        return None
    synchronous = reader.is_synchronous(args)
    can_see_end = synchronous or (bool(reader.buffers_at) and backend.completion.can_be_timed_aside)
    is_coalesced = backend.batch is not None or (backend.completion.has_status and reader.is_uneven(args))
    alone = reader.tag_at is None and not is_coalesced
    if not (can_see_end and alone and backend.collectives and backend.members > 1) or reader.op == "BARRIER":
        return Plan(markers, 0, synchronous)
    observer.sampling.add(backend.collectives.id)
    return Plan(markers, observer.sampling.rarity(synchronous), synchronous)


def weight_of(
    observer: DeviceObserver, plan: Plan, lane: int, sequence: int, reader: CallReader, args: Sequence[Any]
) -> int:
    """0 if it is not to be timed. By sequence number, so that all ranks time the same operations."""
    period = PERIODS[lane] * plan.rarity
    if not period or not is_sampled(sequence, period):
        return 0
    return period if plan.synchronous or observer.asynchronous.are_long_lived(reader.buffers(args)) else 0


def mark(plan: Plan, operation: Operation, weight: int, buffers: Sequence[torch.Tensor]) -> Stopwatch | None:
    place = plan.markers.mark(key_of(operation.lane.id, operation.sequence), weight)
    return None if place is None else Stopwatch(place, buffers)


def stop(observer: DeviceObserver, plan: Plan, watch: Stopwatch, operation: Operation, work: Any) -> None:
    if plan.synchronous or work is None:
        plan.markers.stop(watch.place, STOPPED)
        return
    key = key_of(operation.lane.id, operation.sequence)
    observer.asynchronous.hold(key, watch.buffers)
    if not stop_aside(plan.markers, watch.place, operation.lane.id, work, operation.completion.has_status):
        observer.asynchronous.let_go(key)
