"""Lays out the plot of step time over wall time. Positions are fractions of its width and height."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.present.text import duration, step_time
from rankwatch.present.views.report import MAX_PLOT_HEIGHT, longest_step, share
from rankwatch.proto.v1.attempt_pb2 import StepTime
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
        off_scale=[span for span, point in levels if max(point.seconds, point.longest_seconds) > top],
        longest=longest_step(report),
        downtimes=list(_downtimes(report)),
        incidents=[
            (_span(report, each.opened_at, each.closed_at or report.until), each) for each in report.incidents
        ],
    )


def _span(report: JobReport, since: float, until: float, label: str = "") -> Span:
    left, right = (share(at - report.started_at, report.seconds) for at in (since, until))
    return Span(left, max(right - left, 0), label)


def _stretches(report: JobReport) -> Iterator[tuple[float, StepTime]]:
    """Each point with its beginning: the point before it, or where its attempt began to train."""
    starts = sorted(each.started_at + each.split.start_up for each in report.attempts)
    before = None
    for point in report.step_times:
        start = max([report.started_at, *starts[: bisect.bisect(starts, point.at)][-1:]])
        if before is None or before < start:
            before = max(start, point.at - point.steps * point.seconds if point.longest_seconds else start)
        yield before, point
        before = point.at


def _levels(report: JobReport) -> Iterator[tuple[Span, StepTime]]:
    for since, point in _stretches(report):
        label = f"{step_time(point.seconds)} a step, up to step {point.step:,}"
        if point.steps == 1:
            label = f"{step_time(point.seconds)} at step {point.step:,}"
        elif point.longest_seconds:
            label += f"; the longest took {step_time(point.longest_seconds)}"
        yield _span(report, since, point.at, label), point


def _steps_by(report: JobReport, at: float) -> int:
    """It rounds up, since a point is timed by a step's operation, and the optimizer follows that."""
    done = 0
    for since, point in _stretches(report):
        if at < point.at:
            before = max(done, point.step - point.steps) if point.steps else done
            made = math.ceil((point.step - before) * share(at - since, point.at - since))
            return before + made if at >= since else done
        done = point.step
    # A step is timed by the operation that follows it, and the last has none.
    last = report.step_times[-1]
    return max(done, report.steps) if at >= last.at + report.step_seconds else done


def _path(levels: list[tuple[Span, StepTime]], top: float) -> str:
    commands, reached = [], -1.0
    for span, point in levels:
        y = 1 - min(point.seconds / top, 1)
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
        done = _steps_by(report, report.started_at + elapsed)
        yield (
            share(elapsed, report.seconds),
            f"{number * stride:g} {name}",
            f"step {done:,}" if done else "",
        )


def _tick(seconds: float) -> str:
    return "0" if not seconds else f"{1000 * seconds:g} ms" if seconds < 1 else f"{seconds:g} s"


def _round_stride(extent: float) -> float:
    power = 10.0 ** math.floor(math.log10(extent / _MAX_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MAX_TICKS >= extent)
