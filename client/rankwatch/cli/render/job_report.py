"""What `report` prints, and the three lines of it with which `run` ends."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from rankwatch.cli.render.explanation import Parts, colour
from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.present.names import job_name
from rankwatch.present.text import count, duration, sentence, step_time
from rankwatch.present.wording import report as words
from rankwatch.proto.v1.query_pb2 import JobReport

MAX_ROWS = 8
_BAR_WIDTH = 30
_PLOT_WIDTH = 60
_LEVELS = "▁▂▃▄▅▆▇█"
_RIGHT_ALIGNED = {"lost", "of that in hangs", "ran", "steps", "time", "share"}


def job_report(report: JobReport) -> Parts:
    period = f"{when(report.started_at)} to {when(report.until)}"
    facts = f"  {report.state}  {count(report.world_size, 'rank')}  {period}"
    yield Text.assemble(text(job_name(report.job, report.owner), "bold"), text(facts))
    yield text(sentence(words.headline(report) + words.comparison(report)), "bold")
    yield from map(text, words.findings(report))
    shares = [(name, seconds, words.share(report, seconds)) for name, seconds in words.parts_of(report)]
    yield from _section(
        "Where the time went",
        ("", "time", "share", ""),
        [
            (name, duration(seconds), words.percent(share), "█" * round(_BAR_WIDTH * share))
            for name, seconds, share in shares
        ],
    )
    yield from _incidents(report)
    ranks = words.notable(report, report.lost_to_ranks)
    yield from _section(
        "Lost to ranks",
        ("rank", "host", "lost", "of that in hangs"),
        [(str(each.rank), each.host, duration(each.seconds), _unless_0(each.hang_seconds)) for each in ranks],
    )
    hosts = words.notable(report, report.lost_to_hosts)
    yield from _section(
        "Lost to hosts",
        ("host", "lost", "of that in hangs"),
        [
            (each.host, duration(each.seconds), _unless_0(each.hang_seconds))
            for each in hosts
            if report.lost_to_hosts[1:]
        ],
    )
    yield from _section(
        "Expected waits", ("", ""), [(each.label, duration(each.seconds)) for each in report.expected]
    )
    yield from _step_times(report)
    yield from _section(
        "Attempts, latest first",
        ("", "started", "ran", "steps", "state", "downtime before it"),
        [
            (
                str(each.number),
                when(each.started_at),
                duration(each.until - each.started_at),
                f"{each.steps:,}",
                each.state,
                _unless_0(each.downtime_seconds),
            )
            for each in reversed(report.attempts)
            if report.attempts[1:]
        ],
    )
    if report.notes:
        yield BLANK
        yield from (text(note, "dim") for note in report.notes)


def closing_lines(report: JobReport, where: str) -> Iterator[str]:
    yield words.headline(report)
    lost = sorted(words.parts_of(report)[1:], key=lambda part: -part[1])
    yield f"not training: {', '.join(f'{name} {duration(seconds)}' for name, seconds in lost) or 'nothing'}"
    ranks = [
        f"{words.rank_and_host(each)} {duration(each.seconds)}"
        for each in words.notable(report, report.lost_to_ranks)[:3]
    ]
    nobody = next(iter(report.attempts[-1].measurement_gaps), "no rank cost much")
    blame = f"lost to {', '.join(ranks)}" if ranks else nobody
    yield f"{blame}; more: rankwatch report {where}"


def _incidents(report: JobReport) -> Parts:
    """A summary has a line of its own: in a table's last column it would be a few words wide."""
    shown = words.worst_incidents(report)[:MAX_ROWS]
    if shown:
        yield BLANK
        yield Text.assemble(text("Incidents, worst first", "bold"), text("  (rankwatch explain ID)", "dim"))
    for each in shown:
        cost = f"cost {duration(each.lost_seconds)}" if each.lost_seconds else ""
        facts = when(each.opened_at), words.step_of(report, each), cost, "still open" if each.open else ""
        kind = text(each.kind, f"bold {colour(each)}")
        yield indented(Text.assemble(text(each.id), "  ", kind, "  ", "  ".join(filter(None, facts))))
        yield indented(text(each.summary), 4)
    yield from _more(report.incident_count - len(shown))


def _more(hidden: int) -> Parts:
    if hidden > 0:
        yield indented(text(f"({hidden:,} more: see --html or --json)", "dim"))


def _section(title: str, headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> Parts:
    if rows:
        yield BLANK
        yield text(title, "bold")
        grid = table(headings, rows[:MAX_ROWS])
        for column in grid.columns[:-1]:
            column.no_wrap = True
        for column in grid.columns:
            column.justify = "right" if column.header in _RIGHT_ALIGNED else "left"
        yield indented(grid)
    yield from _more(len(rows) - MAX_ROWS)


def _step_times(report: JobReport) -> Parts:
    points = list(report.step_times)
    if len(points) < 2:
        return
    stride = -(-len(points) // _PLOT_WIDTH)
    columns = [max(each.seconds for each in points[at : at + stride]) for at in range(0, len(points), stride)]
    # One long pause must not flatten all the rest.
    top = min(max(columns), 4 * report.step_seconds or max(columns)) or 1.0
    plot = "".join(_LEVELS[round((len(_LEVELS) - 1) * min(max(each / top, 0), 1))] for each in columns)
    yield BLANK
    yield text(f"Step time, with all pauses, from step {points[0].step:,} to {points[-1].step:,}", "bold")
    yield indented(text(plot))
    lowest, highest = (step_time(pick(each.seconds for each in points)) for pick in (min, max))
    yield indented(text(f"{lowest} to {highest}; █ is {step_time(top)} or more", "dim"))


def _unless_0(seconds: float) -> str:
    return duration(seconds) if seconds else ""
