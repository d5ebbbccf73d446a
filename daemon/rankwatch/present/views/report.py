"""Where a job's time went, as people read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.model.activity import SHORTEST_PAUSE_SECONDS
from rankwatch.present.names import job_name
from rankwatch.present.text import count, duration, sentence, step_time
from rankwatch.present.views.conditions import is_hang, outcome_condition
from rankwatch.present.views.endings import last_fault
from rankwatch.present.views.incident import IncidentEntry, incident_entry
from rankwatch.present.views.parts import Line, Table, When, given, some_time
from rankwatch.present.views.pauses import (
    WAITING_FOR_REQUESTS,
    current_pause,
    idle_seconds,
    named_pauses,
    pause_name,
)
from rankwatch.present.wording.step_split import step_parts
from rankwatch.proto.v1.attempt_pb2 import HostLoss, RankLoss
from rankwatch.proto.v1.query_pb2 import Incident, Job, JobReport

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
# A loss below either is jitter. The first two are for the list of ranks, and the others for naming one.
_NOTABLE_SECONDS, _NOTABLE_SHARE = 1.0, 0.005
_COSTLY_SECONDS, _COSTLY_SHARE = 2.0, 0.01
# Times the average other rank's loss.
_STANDS_OUT = 2.0
_PAUSES_NAMED = 3
_SHORT_GAPS = f"Gaps of under {SHORTEST_PAUSE_SECONDS:.0f} s between requests count as serving."
_TONES = {"failed": "critical", "unknown": "warning"}


class Bar(NamedTuple):
    label: str
    part: str  # of PART_NAMES, or "idle"
    time: str
    percent: str  # of the wall time, or of a step
    length: float  # from 0 to 1, as is the next
    hang_length: float
    remark: str


@dataclass(frozen=True)
class ReportView:
    name: str
    state: str
    tone: str
    period: str
    headline: str
    findings: list[Line]
    parts: list[Bar]
    pauses: list[Bar]
    step: list[Bar]  # the parts of the average one
    incidents: list[IncidentEntry]  # worst first
    incident_count: int
    losses: dict[str, list[Bar]]  # by title
    attempts: Table
    notes: Sequence[str]


def view_report(report: JobReport, when: When) -> ReportView:
    def bar(label: str, part: str, seconds: float, whole: float, hangs: float = 0.0) -> Bar:
        percent, remark = _percent(seconds, report.seconds), f"{duration(hangs)} in hangs" if hangs else ""
        return Bar(
            label, part, duration(seconds), percent, share(seconds, whole), share(hangs, whole), remark
        )

    def losses(found: Sequence[RankLoss | HostLoss]) -> list[Bar]:
        return [
            bar(_loser(each), "waits", each.seconds, found[0].seconds, each.hang_seconds)
            for each in _notable(report, found)
        ]

    pauses = [each for each in named_pauses(report) if each.seconds >= _LEAST_SECONDS]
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
            _state(each.state),
            some_time(each.downtime_seconds),
        )
        for each in reversed(report.attempts)
        if report.attempts[1:]
    ]
    return ReportView(
        name=job_name(report.job, report.owner),
        state=_state(report.state),
        tone=_TONES.get(report.state, ""),
        period=f"{count(report.world_size, 'rank')}, started {when(report.started_at)}, {until}",
        headline=sentence(_headline(report) + _comparison(report)),
        findings=list(_findings(report, worst)),
        parts=[bar(_name(report, part), part, seconds, report.seconds) for part, seconds in _parts(report)],
        pauses=[
            bar(pause_name(each, report.world_size), "pauses", each.seconds, pauses[0].seconds)
            for each in pauses
        ],
        step=[_step_bar(report, *each) for each in step_parts(report.step_split)],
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
        notes=[
            *report.notes,
            *given(_SHORT_GAPS * report.serving, "" if report.steps else report.step_split.summary),
        ],
    )


def closing_lines(report: JobReport, where: str) -> Iterator[str]:
    """With which `rankwatch run` ends."""
    yield from (f"{verdict} (incident {incident.id})" for verdict, incident in _verdicts(report))
    bound = report.step_split.bound_by
    yield _headline(report) + (bound and f", bound by {bound}")
    lost = [f"{PART_NAMES[part]} {duration(seconds)}" for part, seconds in _lost_parts(report)]
    named = f"; the pauses: {pauses}" if (pauses := _longest_pauses(report)) else ""
    yield f"not {_name(report, 'training')}: {', '.join(lost) or 'nothing'}{named}"
    ranks = [f"{_loser(each)} {duration(each.seconds)}" for each in _costly(report)[:3]]
    nobody = next(
        iter(report.attempts[-1].measurement_gaps), "no rank cost much" + " outside pauses" * bool(named)
    )
    blame = f"lost to {', '.join(ranks)}" if ranks else nobody
    yield f"{blame}; more: rankwatch report {where}"


def longest_step(report: JobReport) -> str:
    """Earlier releases stored only means."""
    longest = max(each.longest_seconds for each in report.step_times)
    mean = max(each.seconds for each in report.step_times)
    if longest >= 0.999 * mean:
        return f"the longest step took {step_time(longest)}"
    return f"the slowest steps took {step_time(mean)} on average"


def share(seconds: float, whole: float) -> float:
    return min(max(seconds / whole, 0), 1) if whole > 0 else 0.0


def _percent(seconds: float, whole: float) -> str:
    return "<1%" if 0 < (fraction := share(seconds, whole)) < 0.01 else f"{fraction:.0%}"


def _step_bar(report: JobReport, label: str, seconds: float) -> Bar:
    whole = report.step_split.seconds
    return Bar(
        label, "training", step_time(seconds), _percent(seconds, whole), share(seconds, whole), 0.0, ""
    )


def _headline(report: JobReport) -> str:
    number = report.attempts[-1].number
    attempts = f" and {count(number, 'attempt')}" if number > 1 else ""
    if report.serving:
        idle = share(idle_seconds(report), report.seconds)
        up = f"{duration(report.seconds)}{attempts}"
        return f"a server for {up}, {WAITING_FOR_REQUESTS} at least {idle:.0%} of the time"
    steps = count(report.steps, "step") if report.steps else "no optimizer steps"
    each = f" of {step_time(report.step_seconds)}" if report.step_seconds else ""
    return f"{steps}{each} in {duration(report.seconds)}{attempts}, goodput {report.goodput:.0%}"


def _comparison(report: JobReport) -> str:
    if report.serving or report.step_seconds <= 0 or report.earlier_step_seconds <= 0:
        return ""
    change = report.step_seconds / report.earlier_step_seconds - 1
    differs = f"{abs(change):.0%} {'longer' if change > 0 else 'less'} than"
    how = "as long as" if abs(change) < _SAME_PACE else differs
    return f"; a step takes {how} in its previous run ({step_time(report.earlier_step_seconds)})"


def _state(state: str) -> str:
    """In the overview's words."""
    return state if state == "running" else outcome_condition(state).word


def _verdicts(report: JobReport) -> Iterator[tuple[str, Incident]]:
    """What makes the figures beside the point."""
    last = report.attempts[-1]
    corrupting = [each for each in report.incidents if policy_of(each.kind).corrupts_results]
    # Ranks that disagree may hang or die at once, and then nothing has used what they got.
    if first := min(corrupting, key=lambda each: (not _ran_on(report, each), each.opened_at), default=None):
        step = _entry(report, first, str).step
        how = f"{'are' if _ran_on(report, first) else 'may be'} wrong{f' from {step}' if step else ''}"
        yield f"its results {how}", first
    fault = last_fault(each for each in report.incidents if each.run == last.run)
    if fault and _has_hung(report, fault) and last.state not in ("running", "finished"):
        how = "was last seen" if last.state == "unknown" else "ended"
        length = fault.lost_seconds or fault.evidence.waited_seconds
        hang = f"a hang of {duration(length)}" if length else "a hang"
        yield f"it {how} in {hang}", fault


def _has_hung(report: JobReport, fault: Incident) -> bool:
    if policy_of(fault.kind).corrupts_results:
        return fault.lost_seconds >= _NOTABLE_SECONDS and not _ran_on(report, fault)
    return is_hang(fault.kind)


def _ran_on(report: JobReport, incident: Incident) -> bool:
    return any(
        each.state == "finished"
        or each.steps > incident.step + 1
        or each.last_progress_at > incident.opened_at + 1
        for each in report.attempts
        if each.run == incident.run
    )


def _findings(report: JobReport, worst_first: list[Incident]) -> Iterator[Line]:
    """What to know first: what is wrong with the job or ended it, and then what cost most."""
    verdicts = list(_verdicts(report))
    for index, (verdict, incident) in enumerate(verdicts):
        lead_in = ". At the time:" if is_hang(incident.kind) else ":"
        is_told = index and incident.id == verdicts[0][1].id
        yield Line(sentence(verdict if is_told else f"{verdict}{lead_in} {incident.summary}"), "critical")
    untold = [each for each in worst_first if all(each.id != told.id for _, told in verdicts)]
    yield from map(Line, _last_news(report, untold, bool(verdicts)))
    if lost := _lost_parts(report):
        (part, most), total = lost[0], duration(sum(seconds for _, seconds in lost))
        largest = f"The largest part is {PART_NAMES[part]}, with {duration(most)}"
        named = f": {pauses}" if part == "pauses" and (pauses := _longest_pauses(report)) else ""
        what = "neither serving nor waiting for requests" if report.serving else "not training"
        yield Line(f"{total} were {what}. {largest}{named}.")
    if report.steps and report.step_split.summary:
        yield Line(report.step_split.summary)
    for worst in _costly(report)[:1]:
        yield Line(f"The costliest rank is {_loser(worst)}: others waited {duration(worst.seconds)} for it.")


def _last_news(report: JobReport, worst_first: list[Incident], has_verdict: bool) -> Iterator[str]:
    last = report.attempts[-1]
    own = [each for each in worst_first if each.run == last.run]
    if still_open := [each for each in own if each.open]:
        yield f"Open now: {still_open[0].summary}"
    elif last.state == "failed" and (fault := last_fault(own)):
        yield f"Its last fault: {fault.summary}"
    elif last.crash and not has_verdict:
        yield sentence(f"it crashed: {last.crash}")
    if last.suspended:
        yield "It is suspended: all its ranks are stopped or frozen."
    elif last.expecting:
        yield f'It is in the expected wait "{last.expecting}".'
    elif last.HasField("pause") and last.state == "running":
        yield sentence(f"now {current_pause(Job(pause=last.pause, world_size=last.world_size))}")


def _longest_pauses(report: JobReport) -> str:
    pauses = [each for each in named_pauses(report) if each.seconds >= _NOTABLE_SECONDS]
    named = [f"{pause_name(each, report.world_size)}, {duration(each.seconds)}" for each in pauses]
    rest = [f"{len(named) - _PAUSES_NAMED:,} more"] if named[_PAUSES_NAMED:] else []
    return "; ".join(named[:_PAUSES_NAMED] + rest)


def _entry(report: JobReport, incident: Incident, when: When) -> IncidentEntry:
    """Each attempt counts its steps from 0."""
    entry = incident_entry(incident, when, report.until)
    numbers = [each.number for each in report.attempts if each.run == incident.run and report.attempts[1:]]
    return replace(entry, step=f"{entry.step} of attempt {numbers[0]}") if entry.step and numbers else entry


def _loser(loss: RankLoss | HostLoss) -> str:
    if isinstance(loss, HostLoss):
        return loss.host
    return f"rank {loss.rank} ({loss.host})" if loss.host else f"rank {loss.rank}"


def _notable(report: JobReport, losses: Sequence[RankLoss | HostLoss]) -> list[RankLoss | HostLoss]:
    """A hang is never jitter, however long the job."""
    least = max(_NOTABLE_SECONDS, _NOTABLE_SHARE * report.seconds)
    return [each for each in losses if each.hang_seconds >= _NOTABLE_SECONDS or each.seconds >= least]


def _costly(report: JobReport) -> list[RankLoss]:
    """Where ranks take turns at being last, none of them is the cause."""
    total, others = sum(each.seconds for each in report.lost_to_ranks), max(report.world_size - 1, 1)
    least = max(_COSTLY_SECONDS, _COSTLY_SHARE * report.seconds)
    return [
        each
        for each in report.lost_to_ranks
        if each.hang_seconds >= _NOTABLE_SECONDS
        or each.seconds >= max(least, _STANDS_OUT * (total - each.seconds) / others)
    ]


def _name(report: JobReport, part: str) -> str:
    of_a_server = {"training": "serving", "idle": WAITING_FOR_REQUESTS} if report.serving else {}
    return of_a_server.get(part) or PART_NAMES[part]


def _parts(report: JobReport) -> list[tuple[str, float]]:
    """Training, and then those that took any time."""
    idle = idle_seconds(report)
    parts = {"training": 0.0, "idle": idle} | {part: getattr(report.split, part) for part in PART_NAMES}
    parts["pauses"] -= idle
    return [
        (part, seconds) for part, seconds in parts.items() if part == "training" or seconds >= _LEAST_SECONDS
    ]


def _lost_parts(report: JobReport) -> list[tuple[str, float]]:
    return sorted((each for each in _parts(report)[1:] if each[0] != "idle"), key=lambda part: -part[1])
