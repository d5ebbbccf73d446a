"""Lays out the plot of step time over wall time. Positions are fractions of its width and height."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.present.text import duration, step_time
from rankwatch.present.views.report import MAX_PLOT_HEIGHT, share
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

_MAX_TICKS = 4
_TIME_UNITS = (86_400, "d"), (3_600, "h"), (60, "min"), (1, "s")


@dataclass(frozen=True)
class Span:
    left: float
    width: float
    label: str = ""


@dataclass(frozen=True)
class StepPlot:
    path: str  # in a box of 1 by 1
    step_time_ticks: list[tuple[float, str]]  # from the top
    time_ticks: list[tuple[float, str, str]]  # with the step by then
    off_scale: list[Span]
    longest: str
    downtimes: list[Span]
    incidents: list[tuple[Span, Incident]]


def step_plot(report: JobReport) -> StepPlot | None:
    times = [point.seconds for point in report.step_times]
    if len(times) < 2 or min(times) < 1e-9 or report.seconds < 1e-3:
        return None
    highest = min(1.1 * max(times), MAX_PLOT_HEIGHT * max(report.step_seconds, statistics.median(times)))
    stride = _round_stride(highest)
    ticks = math.ceil(highest / stride)
    top = ticks * stride
    levels = list(_levels(report))
    return StepPlot(
        path=_path(levels, top),
        step_time_ticks=[(1 - n / ticks, _tick(n * stride)) for n in range(ticks + 1)],
        time_ticks=list(_time_ticks(report)),
        off_scale=[span for span, seconds in levels if seconds > top],
        longest=step_time(max(times)),
        downtimes=list(_downtimes(report)),
        incidents=[
            (_span(report, each.opened_at, each.closed_at or report.until), each) for each in report.incidents
        ],
    )


def _span(report: JobReport, since: float, until: float, label: str = "") -> Span:
    left, right = (share(at - report.started_at, report.seconds) for at in (since, until))
    return Span(left, max(right - left, 0), label)


def _levels(report: JobReport) -> Iterator[tuple[Span, float]]:
    """A point is the mean since the one before it, or since its attempt began to train."""
    starts = sorted(each.started_at + each.split.start_up for each in report.attempts)
    before = report.started_at
    for point in report.step_times:
        since = max([before, *starts[: bisect.bisect(starts, point.at)][-1:]])
        label = f"{step_time(point.seconds)} a step, up to step {point.step:,}"
        yield _span(report, since, point.at, label), point.seconds
        before = point.at


def _path(levels: list[tuple[Span, float]], top: float) -> str:
    commands, reached = [], -1.0
    for span, seconds in levels:
        y = 1 - min(seconds / top, 1)
        is_joined = math.isclose(span.left, reached)
        reached = span.left + span.width
        commands.append((f"V{y:.4f}" if is_joined else f"M{span.left:.4f} {y:.4f}") + f"H{reached:.4f}")
    return "".join(commands)


def _downtimes(report: JobReport) -> Iterator[Span]:
    for attempt in report.attempts:
        if seconds := attempt.downtime_seconds:
            until = attempt.started_at + attempt.split.start_up
            yield _span(
                report, until - seconds, until, f"{duration(seconds)} before attempt {attempt.number}"
            )


def _time_ticks(report: JobReport) -> Iterator[tuple[float, str, str]]:
    unit, name = next((each for each in _TIME_UNITS if report.seconds >= 3 * each[0]), _TIME_UNITS[-1])
    stride = _round_stride(report.seconds / unit)
    for number in itertools.count():
        elapsed = number * stride * unit
        if elapsed > 0.92 * report.seconds:  # its label would leave the plot
            return
        done = [point.step for point in report.step_times if point.at <= report.started_at + elapsed]
        yield (
            share(elapsed, report.seconds),
            f"{number * stride:g} {name}",
            f"step {max(done):,}" if done else "",
        )


def _tick(seconds: float) -> str:
    return "0" if not seconds else f"{1000 * seconds:g} ms" if seconds < 1 else f"{seconds:g} s"


def _round_stride(extent: float) -> float:
    power = 10.0 ** math.floor(math.log10(extent / _MAX_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MAX_TICKS >= extent)
