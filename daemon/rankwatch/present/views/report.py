"""Where a job's time went, as people read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankwatch.present.names import job_name
from rankwatch.present.text import count, duration, sentence, step_time
from rankwatch.present.views.incident import IncidentEntry, incident_entry
from rankwatch.present.views.parts import Table, When, some_time
from rankwatch.proto.v1.attempt_pb2 import HostLoss, RankLoss
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

# By the fields of TimeSplit.
PART_NAMES = {
    "training": "training",
    "start_up": "start-up",
    "checkpoints": "checkpoints",
    "pauses": "pauses",
    "expected_waits": "expected waits",
    "waits": "waits for late ranks",
    "hangs": "hangs",
    "restarts": "restarts",
    "shutdown": "shutdown",
    "suspended": "suspension",
}
# Of the usual step time, in a plot. One long pause must not flatten all the rest.
MAX_PLOT_HEIGHT = 4

_LEAST_SECONDS = 0.05
_SAME_PACE = 0.03
# Of the wall time. Less is jitter.
_NOTABLE_SHARE = 0.005


class Bar(NamedTuple):
    label: str
    part: str  # of PART_NAMES
    time: str
    percent: str  # of the wall time
    length: float  # from 0 to 1, as is the next
    hang_length: float
    remark: str


@dataclass(frozen=True)
class ReportView:
    name: str
    state: str
    period: str
    headline: str
    findings: list[str]
    parts: list[Bar]
    incidents: list[IncidentEntry]  # worst first
    incident_count: int
    losses: dict[str, list[Bar]]  # by title
    attempts: Table
    notes: Sequence[str]


def view_report(report: JobReport, when: When) -> ReportView:
    def bar(label: str, part: str, seconds: float, whole: float, hangs: float = 0.0) -> Bar:
        fraction, remark = share(seconds, report.seconds), f"{duration(hangs)} in hangs" if hangs else ""
        percent = "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"
        return Bar(
            label, part, duration(seconds), percent, share(seconds, whole), share(hangs, whole), remark
        )

    def losses(found: Sequence[RankLoss | HostLoss]) -> list[Bar]:
        return [
            bar(_loser(each), "waits", each.seconds, found[0].seconds, each.hang_seconds)
            for each in _notable(report, found)
        ]

    worst = sorted(
        report.incidents, key=lambda each: (not each.open, each.severity != "critical", -each.lost_seconds)
    )
    until = f"{'as of' if report.state in ('running', 'unknown') else 'ended'} {when(report.until)}"
    attempts = [
        (
            str(each.number),
            when(each.started_at),
            duration(each.until - each.started_at),
            f"{each.steps:,}",
            each.state,
            some_time(each.downtime_seconds),
        )
        for each in reversed(report.attempts)
        if report.attempts[1:]
    ]
    return ReportView(
        name=job_name(report.job, report.owner),
        state=report.state,
        period=f"{count(report.world_size, 'rank')}, started {when(report.started_at)}, {until}",
        headline=sentence(_headline(report) + _comparison(report)),
        findings=list(_findings(report, worst)),
        parts=[bar(PART_NAMES[part], part, seconds, report.seconds) for part, seconds in _parts(report)],
        incidents=[_entry(report, each, when) for each in worst],
        incident_count=report.incident_count,
        losses={
            "Lost to ranks": losses(report.lost_to_ranks),
            "Lost to hosts": losses(report.lost_to_hosts if report.lost_to_hosts[1:] else []),
            "Expected waits": [
                bar(each.label, "expected_waits", each.seconds, report.split.expected_waits)
                for each in report.expected
            ],
        },
        attempts=Table(("", "started", "ran", "steps", "state", "downtime before it"), attempts),
        notes=report.notes,
    )


def closing_lines(report: JobReport, where: str) -> Iterator[str]:
    """With which `rankwatch run` ends."""
    yield _headline(report)
    lost = [f"{PART_NAMES[part]} {duration(seconds)}" for part, seconds in _lost_parts(report)]
    yield f"not training: {', '.join(lost) or 'nothing'}"
    ranks = [
        f"{_loser(each)} {duration(each.seconds)}" for each in _notable(report, report.lost_to_ranks)[:3]
    ]
    nobody = next(iter(report.attempts[-1].measurement_gaps), "no rank cost much")
    blame = f"lost to {', '.join(ranks)}" if ranks else nobody
    yield f"{blame}; more: rankwatch report {where}"


def share(seconds: float, whole: float) -> float:
    return min(max(seconds / whole, 0), 1) if whole > 0 else 0.0


def _headline(report: JobReport) -> str:
    steps = count(report.steps, "step") if report.steps else "no optimizer steps"
    each = f" of {step_time(report.step_seconds)}" if report.step_seconds else ""
    number = report.attempts[-1].number
    attempts = f" and {count(number, 'attempt')}" if number > 1 else ""
    return f"{steps}{each} in {duration(report.seconds)}{attempts}, goodput {report.goodput:.0%}"


def _comparison(report: JobReport) -> str:
    if report.step_seconds <= 0 or report.earlier_step_seconds <= 0:
        return ""
    change = report.step_seconds / report.earlier_step_seconds - 1
    differs = f"{abs(change):.0%} {'longer' if change > 0 else 'less'} than"
    how = "as long as" if abs(change) < _SAME_PACE else differs
    return f"; a step takes {how} in its previous run ({step_time(report.earlier_step_seconds)})"


def _findings(report: JobReport, worst_first: list[Incident]) -> Iterator[str]:
    """What to know first: what is wrong now or ended the job, and then what cost most."""
    last = report.attempts[-1]
    own = [each for each in worst_first if each.run == last.run]
    if still_open := [each for each in own if each.open]:
        yield f"Open now: {still_open[0].summary}"
    elif last.state == "failed" and (faults := [each for each in own if each.severity == "critical"]):
        yield f"Its last fault: {max(faults, key=lambda each: each.opened_at).summary}"
    if last.suspended:
        yield "It is suspended: all its ranks are stopped or frozen."
    elif last.expecting:
        yield f'It is in the expected wait "{last.expecting}".'
    if lost := _lost_parts(report):
        (part, most), total = lost[0], duration(sum(seconds for _, seconds in lost))
        yield f"{total} were not training. The largest part is {PART_NAMES[part]}, with {duration(most)}."
    for worst in _notable(report, report.lost_to_ranks)[:1]:
        yield f"The costliest rank is {_loser(worst)}: others waited {duration(worst.seconds)} for it."


def _entry(report: JobReport, incident: Incident, when: When) -> IncidentEntry:
    """Each attempt counts its steps from 0."""
    entry = incident_entry(incident, when)
    numbers = [each.number for each in report.attempts if each.run == incident.run and report.attempts[1:]]
    return replace(entry, step=f"{entry.step} of attempt {numbers[0]}") if entry.step and numbers else entry


def _loser(loss: RankLoss | HostLoss) -> str:
    if isinstance(loss, HostLoss):
        return loss.host
    return f"rank {loss.rank} ({loss.host})" if loss.host else f"rank {loss.rank}"


def _notable(report: JobReport, losses: Sequence[RankLoss | HostLoss]) -> list[RankLoss | HostLoss]:
    """A hang is never jitter, however long the job."""
    return [
        each for each in losses if each.hang_seconds or share(each.seconds, report.seconds) >= _NOTABLE_SHARE
    ]


def _parts(report: JobReport) -> list[tuple[str, float]]:
    """Training, and then those that took any time."""
    parts = [(part, getattr(report.split, part)) for part in PART_NAMES]
    return parts[:1] + [(part, seconds) for part, seconds in parts[1:] if seconds >= _LEAST_SECONDS]


def _lost_parts(report: JobReport) -> list[tuple[str, float]]:
    return sorted(_parts(report)[1:], key=lambda part: -part[1])
