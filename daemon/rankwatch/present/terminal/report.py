"""What `report` prints."""

from __future__ import annotations

import math

from rankwatch.present.terminal.drawing import Parts, Row, block, grid, indented, paragraphs, row, text
from rankwatch.present.text import step_time
from rankwatch.present.views.parts import Line, Table, local_time
from rankwatch.present.views.report import MAX_PLOT_HEIGHT, Bar, ReportView, longest_step, view_report
from rankwatch.proto.v1.query_pb2 import JobReport

MAX_ROWS = 9
_BAR_WIDTH = 30
_PLOT_WIDTH = 60
_LEVELS = "▁▂▃▄▅▆▇█"
_RIGHT_ALIGNED = {"ran", "steps", "time", "share"}


def job_report(report: JobReport) -> Parts:
    view = view_report(report, local_time)
    yield row(Line(view.name, "bold"), view.state, view.period)
    yield text(view.headline, "bold")
    yield from map(row, view.findings)
    yield from paragraphs(
        _section("Where the time went", _bars(view.parts)),
        _section("Pauses", _bars(view.pauses), slice(1)),
        _section("The average step", _bars(view.step), slice(1)),
        _incidents(view),
        *(_section(title, _bars(bars)) for title, bars in view.losses.items()),
        _step_times(report),
        _section("Attempts, latest first", view.attempts),
        (text(note, "dim") for note in view.notes),
    )


def _bars(bars: list[Bar]) -> Table:
    rows: list[Row] = [
        (each.label, each.time, each.percent, f"{'█' * round(_BAR_WIDTH * each.length)} {each.remark}")
        for each in bars
    ]
    return Table(("", "time", "share", ""), rows)


def _incidents(view: ReportView) -> Parts:
    """A summary has a line of its own: in a table's last column it would be a few words wide."""
    shown = view.incidents[:MAX_ROWS]
    if shown:
        yield row(Line("Incidents, worst first", "bold"), Line("(rankwatch explain ID)", "dim"))
    for each in shown:
        yield indented(
            row(
                each.id,
                Line(each.kind, each.tone),
                each.opened,
                each.step,
                each.length,
                each.cost,
                "still open" * each.is_open,
            )
        )
        yield indented(text(each.told), 4)
    yield from _more(view.incident_count - len(shown))


def _more(hidden: int) -> Parts:
    return block("", [Line(f"({hidden:,} more: see --html or --json)", "dim")] * (hidden > 0))


def _section(title: str, table: Table, wraps: slice = slice(-1, None)) -> Parts:
    if table.rows:
        yield text(title, "bold")
        drawn = grid(table.headings, table.rows[:MAX_ROWS], wraps)
        for column in drawn.columns:
            column.justify = "right" if column.header in _RIGHT_ALIGNED else "left"
        yield indented(drawn)
        yield from _more(len(table.rows) - MAX_ROWS)


def _step_times(report: JobReport) -> Parts:
    points = list(report.step_times)
    if len(points) < 2:
        return
    first = max(points[0].step - points[0].steps, 0)
    steps = max(points[-1].step - first, 1)
    columns, before = [0.0] * min(steps, _PLOT_WIDTH), first
    for point in points:
        since, until = (max(step - first, 0) * len(columns) / steps for step in (before, point.step))
        for at in range(int(since), min(math.ceil(until), len(columns))):
            columns[at] = max(columns[at], point.seconds)
        before = point.step
    top = min(max(columns), MAX_PLOT_HEIGHT * report.step_seconds or max(columns)) or 1.0
    plot = "".join(_LEVELS[round((len(_LEVELS) - 1) * min(max(each / top, 0), 1))] for each in columns)
    scale = f"from {step_time(min(each.seconds for each in points))}; █ is {step_time(top)} or more"
    yield text(f"Step time, with all pauses, from step {first:,} to {points[-1].step:,}", "bold")
    yield from block("", [Line(plot), Line(f"{scale}; {longest_step(report)}", "dim")])
