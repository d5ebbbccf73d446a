"""One screen of `rankwatch top`: incidents, jobs, groups and ranks, each worst first."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rankwatch.common.text import printable
from rankwatch.present.terminal.drawing import BLANK, Parts, Row, grid, row, text
from rankwatch.present.text import count, ranges
from rankwatch.present.views.incident import incident_entry
from rankwatch.present.views.job import JobView, group_name, view_listed_job
from rankwatch.present.views.parts import Line, local_time, some_time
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

RankKey = tuple[str, int]  # the run and the rank
Jobs = Sequence[tuple[Job, JobView]]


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


def screen(sample: Sample, width: int, height: int | None) -> Parts:
    """At most `height` lines, where there is room for a row of each table."""
    jobs = [(job, view_listed_job(job, sample.incidents, sample.taken_at, local_time)) for job in sample.jobs]
    jobs.sort(key=lambda pair: _job_urgency(*pair))
    running = [(job, view) for job, view in jobs if job.state == "running"]
    incidents = sorted(sample.incidents, key=lambda incident: incident.severity != "critical")
    totals = f"{count(len(running), 'running job')}, {count(len(incidents), 'open incident')}"
    yield row(Line(f"rankwatch on {sample.host}", "bold"), totals)
    if not jobs:
        yield text("No job is being watched.", "dim")
    sections = [
        _incidents(incidents, width),
        _jobs(jobs, sample.rates),
        _pauses(running, width),
        _groups(running),
        _ranks(running, sample.rates, width),
    ]
    sections = [section for section in sections if section.rows]
    for section, room in zip(sections, _share(sections, height), strict=True):
        hidden = len(section.rows) - room
        yield text(f"{room:,} of {count(len(section.rows), section.noun)}:", "dim") if hidden else BLANK
        yield grid(section.headings, section.rows[:room], slice(0))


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
    entries = [incident_entry(each, local_time) for each in incidents]
    # Left to itself the table would shorten the id too, which is what the reader needs for `explain`.
    used = max((len(each.id + each.kind + _short(each.job)) for each in entries), default=0) + 8
    rows: list[Row] = [
        (each.id, Line(each.kind, each.tone), _short(each.job), _short(each.summary, width - used))
        for each in entries
    ]
    return _Section("incident", ("incident", "kind", "job", "summary"), rows)


def _jobs(jobs: Jobs, rates: Mapping[RankKey, float]) -> _Section:
    rows: list[Row] = []
    for job, view in jobs:
        known = [rates[key] for rank in job.ranks if (key := (job.run, rank.placement.rank)) in rates]
        rows.append(
            (
                Line(_short(view.name), "bold" if view.incidents else ""),
                Line(view.condition.word, view.condition.tone),
                view.steps,
                view.step_time,
                view.last_progress,
                f"{job.watched_ranks:,} of {job.world_size:,}",
                _rate(sum(known) / len(known) if known else None),
                some_time(_oldest(job)),
            )
        )
    headings = "job", "state", "step", "step time", "progress", "watched", "ops/s", "pending"
    return _Section("job", headings, rows)


def _pauses(jobs: Jobs, width: int) -> _Section:
    paused = [view for _, view in jobs if view.pause]
    used = max((len(_short(view.name)) for view in paused), default=0) + 3
    rows: list[Row] = [(_short(view.name), _short(view.pause, width - used)) for view in paused]
    return _Section("pause", ("job", "pause"), rows)


def _groups(jobs: Jobs) -> _Section:
    rows: list[tuple[tuple[int, int], Row]] = []
    for place, (job, view) in enumerate(jobs):
        for group in job.groups:
            lag = group.highest_sequence - group.lowest_sequence if group.sequence_checked else 0
            names = _short(view.name), _short(group_name(group)), group.backend, ranges(group.members, 3)
            shown = Line(f"{lag:,}", "yellow" if lag else "") if group.sequence_checked else "unknown"
            rows.append(((place, -lag), (*names, f"{group.highest_sequence:,}", shown)))
    return _Section("group", ("job", "group", "backend", "members", "sequence", "lag"), _in_order(rows))


def _ranks(jobs: Jobs, rates: Mapping[RankKey, float], width: int) -> _Section:
    rows: list[tuple[tuple[int, int], Row]] = []
    for place, (job, view) in enumerate(jobs):
        for rank in sorted(job.ranks, key=_urgency):
            state, rate = (
                view.roles.get(rank.placement.rank, rank.state),
                rates.get((job.run, rank.placement.rank)),
            )
            rows.append(((_ORDER.get(state, 0), place), _rank_row(view.name, rank, state, rate)))
    headings = "job", "rank", "state", "host", "device", "ops/s", "pending", "waited", "caused", "step"
    columns = len(headings) - (width < _WIDTH_FOR_RANK_STEPS)
    return _Section("rank", headings[:columns], [cells[:columns] for cells in _in_order(rows)])


def _job_urgency(job: Job, view: JobView) -> tuple[bool, bool, bool, int]:
    is_critical = any(each.severity == "critical" for each in view.incidents)
    return not is_critical, not view.incidents, job.state != "running", -int(_oldest(job))


def _urgency(rank: RankStatus) -> tuple[int, float]:
    """In whole seconds, so that the operations of a healthy job do not shuffle the rows."""
    return -int(rank.oldest_pending_seconds), -rank.caused_wait_seconds


def _rank_row(job: str, rank: RankStatus, state: str, rate: float | None) -> Row:
    where, style = rank.placement, _STYLES.get(state, "")
    return (
        _short(job),
        Line(str(where.rank), style),
        Line(state, style),
        _short(where.host),
        where.device,
        _rate(rate),
        *map(some_time, (rank.oldest_pending_seconds, rank.waited_seconds, rank.caused_wait_seconds)),
        f"{rank.steps:,}" if rank.steps else "",
    )


def _in_order(rows: list[tuple[tuple[int, int], Row]]) -> list[Row]:
    return [cells for _, cells in sorted(rows, key=lambda keyed: keyed[0])]


def _oldest(job: Job) -> float:
    return max((rank.oldest_pending_seconds for rank in job.ranks), default=0.0)


def _short(words: str, limit: int = _NAME_CHARS) -> str:
    return printable(words, max(limit, len("summary")))


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.1f}"
