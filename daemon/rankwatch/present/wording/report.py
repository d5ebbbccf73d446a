"""The words of a job's report that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rankwatch.present.text import count, duration, step_time
from rankwatch.proto.v1.attempt_pb2 import HostLoss, RankLoss
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

# By the fields of TimeSplit.
PART_NAMES = {
    "training": "training",
    "start_up": "start-up",
    "checkpoints": "checkpoints",
    "expected_waits": "expected waits",
    "waits": "waits for late ranks",
    "hangs": "hangs",
    "restarts": "restarts",
    "shutdown": "shutdown",
    "suspended": "suspension",
}
_LEAST_SECONDS = 0.05
_SAME_PACE = 0.03
# Of the wall time. Less is jitter.
_NOTABLE_SHARE = 0.005

_Loss = TypeVar("_Loss", RankLoss, HostLoss)


def headline(report: JobReport) -> str:
    steps = count(report.steps, "step") if report.steps else "no optimizer steps"
    each = f" of {step_time(report.step_seconds)}" if report.step_seconds else ""
    number = report.attempts[-1].number
    attempts = f" and {count(number, 'attempt')}" if number > 1 else ""
    return f"{steps}{each} in {duration(report.seconds)}{attempts}, goodput {report.goodput:.0%}"


def findings(report: JobReport) -> Iterator[str]:
    """What to know first: what is wrong now or ended the job, and then what cost most."""
    last = report.attempts[-1]
    own = [each for each in worst_incidents(report) if each.run == last.run]
    if still_open := [each for each in own if each.open]:
        yield f"Open now: {still_open[0].summary}"
    elif last.state == "failed" and (faults := [each for each in own if each.severity == "critical"]):
        yield f"Its last fault: {max(faults, key=lambda each: each.opened_at).summary}"
    if last.suspended:
        yield "It is suspended: all its ranks are stopped or frozen."
    elif last.expecting:
        yield f'It is in the expected wait "{last.expecting}".'
    if lost := parts_of(report)[1:]:
        name, most = max(lost, key=lambda part: part[1])
        total = duration(sum(seconds for _, seconds in lost))
        yield f"{total} were not training. The largest part is {name}, with {duration(most)}."
    for worst in notable(report, report.lost_to_ranks)[:1]:
        yield f"The costliest rank is {rank_and_host(worst)}: others waited {duration(worst.seconds)} for it."


def step_of(report: JobReport, incident: Incident) -> str:
    """Each attempt counts its steps from 0."""
    if not incident.HasField("step"):
        return ""
    numbers = [each.number for each in report.attempts if each.run == incident.run and report.attempts[1:]]
    return f"step {incident.step:,}" + "".join(f" of attempt {number}" for number in numbers[:1])


def rank_and_host(loss: RankLoss) -> str:
    return f"rank {loss.rank} ({loss.host})" if loss.host else f"rank {loss.rank}"


def share(report: JobReport, seconds: float) -> float:
    return min(max(seconds / report.seconds, 0), 1) if report.seconds > 0 else 0.0


def percent(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def notable(report: JobReport, losses: Iterable[_Loss]) -> list[_Loss]:
    """A hang is never jitter, however long the job."""
    return [each for each in losses if each.hang_seconds or share(report, each.seconds) >= _NOTABLE_SHARE]


def worst_incidents(report: JobReport) -> list[Incident]:
    return sorted(
        report.incidents, key=lambda each: (not each.open, each.severity != "critical", -each.lost_seconds)
    )


def parts_of(report: JobReport) -> list[tuple[str, float]]:
    """Training, and then those that took any time."""
    parts = [(name, getattr(report.split, field)) for field, name in PART_NAMES.items()]
    return parts[:1] + [(name, seconds) for name, seconds in parts[1:] if seconds >= _LEAST_SECONDS]


def comparison(report: JobReport) -> str:
    """To follow the headline."""
    if report.step_seconds <= 0 or report.earlier_step_seconds <= 0:
        return ""
    change = report.step_seconds / report.earlier_step_seconds - 1
    how = (
        "as long as"
        if abs(change) < _SAME_PACE
        else f"{abs(change):.0%} {'longer' if change > 0 else 'less'} than"
    )
    return f"; a step takes {how} in its previous run ({step_time(report.earlier_step_seconds)})"
