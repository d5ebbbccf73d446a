"""Finds in a batch when steps began: at the first operation after the optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rankwatch.diagnosis.timing.steps import Mark
from rankwatch.proto.ring import REPLAY_START, START
from rankwatch.proto.v1.ingest_pb2 import Batch

TimeOf = Callable[[int], float]


def latest_mark(batch: Batch, time_of: TimeOf) -> Mark | None:
    found = None
    for steps, time_ns in _starts(batch, -1):
        if found and steps != found[0]:
            break
        found = steps, time_ns
    return Mark(found[0], time_of(found[1])) if found else None


def first_mark_after(marked_steps: int, batch: Batch, time_of: TimeOf) -> Mark | None:
    later = (Mark(steps, time_of(time_ns)) for steps, time_ns in _starts(batch, 1) if steps > marked_steps)
    return next(later, None)


def _starts(batch: Batch, direction: int) -> Iterator[tuple[int, int]]:
    events = batch.events
    columns = (each[::direction] for each in (events.kinds, events.details, events.times_ns))
    for kind, steps, time_ns in zip(*columns, strict=True):
        if kind in (START, REPLAY_START):
            yield steps, time_ns
