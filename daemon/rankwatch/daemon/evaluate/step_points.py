"""The points of a report's plot of step times."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rankwatch.diagnosis.timing.steps import StepTimes
from rankwatch.proto.v1.attempt_pb2 import StepTime


def step_points(step_times: StepTimes, counted_from: float, to_wall: float) -> Iterator[StepTime]:
    marks = dict.fromkeys([*step_times.marks.items, *filter(None, [step_times.last])])
    for before, mark in itertools.pairwise(marks):
        seconds = (mark.at - before.at) / (mark.steps - before.steps)
        if mark.at > counted_from:
            yield StepTime(at=mark.at + to_wall, step=mark.steps, seconds=seconds)
