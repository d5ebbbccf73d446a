"""A job as a sidecar sees it now, for `status`, `top` and the overview."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.present.names import full_name, job_name
from rankwatch.present.text import count, duration, name_ranks, ranges, step_time
from rankwatch.present.views.conditions import Condition, job_condition
from rankwatch.present.views.endings import last_fault
from rankwatch.present.views.incident import IncidentEntry, incident_entry
from rankwatch.present.views.parts import Line, Table, When, more, some_time
from rankwatch.present.views.pauses import current_pause
from rankwatch.proto.v1.query_pb2 import GroupStatus, Incident, Job, RankStatus

MAX_GROUPS_SHOWN = 12
PYTHON_TAP_COST = "It adds 30 to 300 microseconds to a call, where the native tap adds 1 to 10"


@dataclass(frozen=True)
class JobView:
    """What is not known is empty."""

    name: str
    full_name: str  # as a command or a link takes it
    condition: Condition
    is_server: bool
    pause: str
    crash: str  # where no incident tells of it
    steps: str
    step_time: str
    last_progress: str
    watched: str
    started: str
    ended: str
    incidents: list[IncidentEntry]
    roles: dict[int, str]  # "culprit" or "suspect"
    ranks: Table
    groups: Table
    notes: list[Line]


def view_job(job: Job, incidents: Sequence[Incident], still: float | None, now: float, when: When) -> JobView:
    """`incidents` are its current ones, and `still` the seconds since its last progress, if it made any."""
    condition = job_condition(job, incidents, still)
    by_state: dict[str, list[RankStatus]] = defaultdict(list)
    for rank in job.ranks:
        by_state[rank.state].append(rank)
    groups = sorted(job.groups, key=lambda group: group.lowest_sequence - group.highest_sequence)
    notes = [Line(f"Cannot be seen: {reason}.", "warning") for reason in job.blind_spots]
    if slow := [rank.placement.rank for rank in job.ranks if rank.tap == "python"]:
        note = f"The Python tap serves {name_ranks(slow)}; `rankwatch doctor` says why. {PYTHON_TAP_COST}."
        notes.append(Line(note, "dim"))
    worst_first = sorted(
        incidents, key=lambda each: (policy_of(each.kind).is_about_pace, each.severity != "critical")
    )
    return JobView(
        name=job_name(job.name, job.owner),
        full_name=full_name(job.name, job.owner),
        condition=condition,
        is_server=job.serving,
        pause=_pause(job, condition),
        crash="" if last_fault(incidents) else job.crash,
        steps=f"{job.steps:,}" if job.steps else "",
        step_time=step_time(job.step_seconds) if job.step_seconds else "",
        last_progress="" if still is None else f"{duration(still)} ago",
        watched=f"{job.watched_ranks:,} of {count(job.world_size, 'rank')}",
        started=when(job.started_at),
        ended=when(job.ended_at) if job.ended_at else "",
        incidents=[incident_entry(each, when, now) for each in worst_first],
        roles={number: "suspect" for each in incidents for number in each.suspects}
        | {number: "culprit" for each in incidents for number in each.culprits},
        ranks=Table(
            ("ranks", "state", "steps", "operations", "oldest pending"), [*map(_ranks_row, by_state.values())]
        ),
        groups=Table(
            ("group", "backend", "members", "sequence"),
            [*map(_group_row, groups[:MAX_GROUPS_SHOWN])],
            more(len(groups) - MAX_GROUPS_SHOWN, "group", "the JSON"),
        ),
        notes=notes,
    )


def view_listed_job(job: Job, open_incidents: Iterable[Incident], now: float, when: When) -> JobView:
    """From the answers to queries, which have the open incidents of all jobs."""
    own = [each for each in open_incidents if each.run == job.run or each.id in job.open_incidents]
    return view_job(job, own, max(now - job.last_progress_at, 0) if job.last_progress_at else None, now, when)


def group_name(group: GroupStatus) -> str:
    return f"{group.name[:12]} ({group.description})" if group.description else group.name[:12]


def _pause(job: Job, condition: Condition) -> str:
    if job.suspended:
        return "all its ranks are stopped or frozen"
    if job.expecting:
        return f'expected wait "{job.expecting}"'
    if job.HasField("pause") and job.state == "running":
        return current_pause(job)
    is_saving = condition is Condition.PAUSED and any(rank.checkpoint.phase for rank in job.ranks)
    return "in a checkpoint" if is_saving else ""


def _ranks_row(ranks: list[RankStatus]) -> tuple[str, ...]:
    return (
        ranges(rank.placement.rank for rank in ranks),
        ranks[0].state,
        _span([rank.steps for rank in ranks]),
        _span([rank.operations for rank in ranks]),
        some_time(max(rank.oldest_pending_seconds for rank in ranks)),
    )


def _group_row(group: GroupStatus) -> tuple[str, ...]:
    sequences = _span([group.lowest_sequence, group.highest_sequence])
    return group_name(group), group.backend, ranges(group.members, 4), sequences


def _span(numbers: list[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))
