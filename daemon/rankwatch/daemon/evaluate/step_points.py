"""The points of a report's plot of step times."""

from __future__ import annotations

from rankwatch.diagnosis.timing.steps import StepTimes
from rankwatch.history.job_report import point_of
from rankwatch.proto.v1.attempt_pb2 import StepTime


def step_points(step_times: StepTimes, counted_from: float, to_wall: float) -> list[StepTime]:
    return [point_of(span, to_wall) for span in step_times.spans.items if span.until > counted_from]
