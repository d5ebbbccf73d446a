"""One screen of `rankwatch top`: incidents, jobs, groups and ranks, each worst first."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rich.console import RenderableType
from rich.text import Text

from rankwatch.cli.render.explanation import colour
from rankwatch.cli.render.pace import condition, last_progress
from rankwatch.cli.render.terminal import BLANK, table, text
from rankwatch.common.text import printable
from rankwatch.present.text import count, duration, ranges, step_time
from rankwatch.proto.v1.query_pb2 import Incident, Job, RankStatus

# Worst first. A role in an open incident goes before the rank's own state.
_STYLES = {
    "culprit": "bold red",
    "suspect": "bold yellow",
    "stopped": "red",
    "silent": "red",
    "waiting": "yellow",
    "unwatched": "yellow",
    "running": "",
    "left": "dim",
}
_ORDER = {word: index for index, word in enumerate(_STYLES)}
_LINES_AROUND_A_TABLE = 2
_NAME_CHARS = 32
# On a narrower screen, a column for each rank's step would cut the hosts' names short.
_WIDTH_FOR_RANK_STEPS = 100

Row = Sequence[str | Text]
RankKey = tuple[str, int]  # the run and the rank


@dataclass(frozen=True)
class Sample:
    host: str
    jobs: Sequence[Job]
    incidents: Sequence[Incident]  # the open ones
    rates: Mapping[RankKey, float] = field(default_factory=dict)  # operations a second
    taken_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class _Section:
    noun: str
    headings: Sequence[str]
    rows: Sequence[Row]


def screen(sample: Sample, width: int, height: int | None) -> Iterator[RenderableType]:
    """At most `height` lines, where there is room for a row of each table."""
    incidents = sorted(sample.incidents, key=lambda incident: incident.severity != "critical")
    worst = {incident.run: index for index, incident in reversed(list(enumerate(incidents)))}
    jobs = sorted(
        sample.jobs, key=lambda j: (worst.get(j.run, len(incidents)), j.state != "running", -int(_oldest(j)))
    )
    running = [job for job in jobs if job.state == "running"]
    totals = f"{count(len(running), 'running job')}, {count(len(incidents), 'open incident')}"
    yield Text.assemble(text(f"rankwatch on {sample.host}", "bold"), f"  {totals}")
    if not jobs:
        yield text("No job is being watched.", "dim")
    sections = [
        _incidents(incidents, width),
        _jobs(jobs, sample),
        _groups(running),
        _ranks(running, incidents, sample.rates, width),
    ]
    sections = [section for section in sections if section.rows]
    for section, room in zip(sections, _share(sections, height), strict=True):
        hidden = len(section.rows) - room
        grid = table(section.headings, section.rows[:room])
        for column in grid.columns:
            column.no_wrap, column.overflow = True, "ellipsis"
        yield text(f"{room:,} of {count(len(section.rows), section.noun)}:", "dim") if hidden else BLANK
        yield grid


def _share(sections: Sequence[_Section], height: int | None) -> list[int]:
    """Deals the lines out in turn, so that what a short table leaves goes to the long ones."""
    if height is None:
        return [len(section.rows) for section in sections]
    rooms = [1] * len(sections)
    spare = height - 1 - (_LINES_AROUND_A_TABLE + 1) * len(sections)
    while spare > 0 and (
        wanting := [i for i, section in enumerate(sections) if rooms[i] < len(section.rows)]
    ):
        rooms[min(wanting, key=rooms.__getitem__)] += 1
        spare -= 1
    return rooms


def _incidents(incidents: Sequence[Incident], width: int) -> _Section:
    # Left to itself the table would shorten the id too, which is what the reader needs for `explain`.
    used = max((len(each.id + each.kind + _short(each.job)) for each in incidents), default=0) + 8
    rows: list[Row] = [
        (
            each.id,
            text(each.kind, f"bold {colour(each)}"),
            _short(each.job),
            _short(each.summary, width - used),
        )
        for each in incidents
    ]
    return _Section("incident", ("incident", "kind", "job", "summary"), rows)


def _jobs(jobs: Sequence[Job], sample: Sample) -> _Section:
    rows: list[Row] = []
    rates, now = sample.rates, sample.taken_at
    for job in jobs:
        known = [rates[key] for rank in job.ranks if (key := (job.run, rank.placement.rank)) in rates]
        rows.append(
            (
                text(_short(job.name), "bold" if job.open_incidents else ""),
                condition(job, sample.incidents, now),
                f"{job.steps:,}" if job.steps else "",
                step_time(job.step_seconds) if job.step_seconds else "",
                last_progress(job, now),
                f"{job.watched_ranks:,} of {job.world_size:,}",
                _rate(sum(known) / len(known) if known else None),
                _age(_oldest(job)),
            )
        )
    headings = "job", "state", "step", "step time", "progress", "watched", "ops/s", "pending"
    return _Section("job", headings, rows)


def _groups(jobs: Sequence[Job]) -> _Section:
    rows: list[tuple[tuple[int, int], Row]] = []
    for place, job in enumerate(jobs):
        for group in job.groups:
            lag = group.highest_sequence - group.lowest_sequence if group.sequence_checked else 0
            name = _short(f"{group.name[:12]} {group.description}")
            shown = text(f"{lag:,}", "yellow" if lag else "") if group.sequence_checked else "unknown"
            row = (
                _short(job.name),
                name,
                group.backend,
                ranges(group.members, 3),
                f"{group.highest_sequence:,}",
            )
            rows.append(((place, -lag), (*row, shown)))
    return _Section("group", ("job", "group", "backend", "members", "sequence", "lag"), _in_order(rows))


def _ranks(
    jobs: Sequence[Job], incidents: Sequence[Incident], rates: Mapping[RankKey, float], width: int
) -> _Section:
    roles = {(each.run, rank): "suspect" for each in incidents for rank in each.suspects}
    roles |= {(each.run, rank): "culprit" for each in incidents for rank in each.culprits}
    rows: list[tuple[tuple[int, int], Row]] = []
    for place, job in enumerate(jobs):
        for rank in sorted(job.ranks, key=_urgency):
            key = job.run, rank.placement.rank
            state = roles.get(key, rank.state)
            rows.append(((_ORDER.get(state, 0), place), _rank_row(job, rank, state, rates.get(key))))
    headings = "job", "rank", "state", "host", "device", "ops/s", "pending", "waited", "caused", "step"
    columns = len(headings) - (width < _WIDTH_FOR_RANK_STEPS)
    return _Section("rank", headings[:columns], [row[:columns] for row in _in_order(rows)])


def _urgency(rank: RankStatus) -> tuple[int, float]:
    """In whole seconds, so that the operations of a healthy job do not shuffle the rows."""
    return -int(rank.oldest_pending_seconds), -rank.caused_wait_seconds


def _rank_row(job: Job, rank: RankStatus, state: str, rate: float | None) -> Row:
    where, style = rank.placement, _STYLES.get(state, "")
    return (
        _short(job.name),
        text(str(where.rank), style),
        text(state, style),
        _short(where.host),
        where.device,
        _rate(rate),
        *map(_age, (rank.oldest_pending_seconds, rank.waited_seconds, rank.caused_wait_seconds)),
        f"{rank.steps:,}" if rank.steps else "",
    )


def _in_order(rows: list[tuple[tuple[int, int], Row]]) -> list[Row]:
    return [row for _, row in sorted(rows, key=lambda keyed: keyed[0])]


def _oldest(job: Job) -> float:
    return max((rank.oldest_pending_seconds for rank in job.ranks), default=0.0)


def _short(words: str, limit: int = _NAME_CHARS) -> str:
    return printable(words, max(limit, len("summary")))


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.1f}"


def _age(seconds: float) -> str:
    return duration(seconds) if seconds else ""
