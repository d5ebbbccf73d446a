"""What `status` and `doctor` print."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.text import Text

from rankwatch.cli.render.explanation import Parts, colour
from rankwatch.cli.render.pace import condition, last_progress
from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.present.names import job_name
from rankwatch.present.text import count, duration, name_ranks, ranges, step_time
from rankwatch.proto.v1.query_pb2 import GetSidecarResponse, GroupStatus, Incident, Job, RankStatus

MAX_GROUPS_SHOWN = 12
PYTHON_TAP_COST = "It adds 30 to 300 microseconds to a call, where the native tap adds 1 to 10"

_STATE_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@dataclass(frozen=True)
class Result:
    """One of `doctor`'s."""

    state: Literal["ok", "note", "problem"]
    subject: str
    text: str


def status(sidecar: GetSidecarResponse, jobs: Sequence[Job], open_incidents: Sequence[Incident]) -> Parts:
    yield text(
        f"rankwatch {sidecar.version} on {sidecar.host}  http://{sidecar.http}  {sidecar.socket}", "dim"
    )
    if sidecar.store_problem:
        yield text(f"Incidents are not being saved: {sidecar.store_problem}", "red")
    if not jobs:
        whose = "No job of yours" if sidecar.own_jobs_only else "No job"
        yield text(
            f"{whose} is being watched. Start one with `rankwatch run -- COMMAND`, or with RANKWATCH=1."
        )
    for job in jobs:
        yield BLANK
        yield from _job(job, [incident for incident in open_incidents if incident.run == job.run])


def doctor(results: Sequence[Result]) -> Parts:
    grid = table(("", "", ""), ((text(r.state, _STATE_STYLES[r.state]), r.subject, r.text) for r in results))
    grid.columns[0].no_wrap = grid.columns[1].no_wrap = True
    yield grid


def _job(job: Job, open_incidents: Sequence[Incident]) -> Parts:
    now = time.time()
    state = condition(job, open_incidents, now)
    watched = (
        f"  {job.watched_ranks:,} of {count(job.world_size, 'rank')} watched  since {when(job.started_at)}"
    )
    yield Text.assemble(
        text(job_name(job.name, job.owner), "bold"),
        "  ",
        state,
        watched,
        text(f"  led by {job.lead}" if job.lead else ""),
    )
    yield indented(text(_pace(job, now)))
    for each in open_incidents:
        yield indented(
            Text.assemble(text(f"{each.kind} {each.id}", f"bold {colour(each)}"), "  ", text(each.summary))
        )
    by_state: dict[str, list[RankStatus]] = defaultdict(list)
    for rank in job.ranks:
        by_state[rank.state].append(rank)
    yield indented(
        table(("ranks", "state", "steps", "operations", "oldest pending"), map(_ranks_row, by_state.values()))
    )
    groups = sorted(job.groups, key=lambda group: group.lowest_sequence - group.highest_sequence)
    if groups:
        yield indented(
            table(("group", "backend", "members", "sequence"), map(_group_row, groups[:MAX_GROUPS_SHOWN]))
        )
    if groups[MAX_GROUPS_SHOWN:]:
        yield indented(text(f"({count(len(groups) - MAX_GROUPS_SHOWN, 'more group')}: see --json)", "dim"))
    yield from (indented(text(f"Cannot be seen: {reason}.", "yellow")) for reason in job.blind_spots)
    if slow := [rank.placement.rank for rank in job.ranks if rank.tap == "python"]:
        note = f"The Python tap serves {name_ranks(slow)}; `rankwatch doctor` says why. {PYTHON_TAP_COST}."
        yield indented(text(note, "dim"))


def _pace(job: Job, now: float) -> str:
    facts = [f'expected wait "{job.expecting}"'] if job.expecting else []
    facts.append(f"step {job.steps:,}" if job.steps else "no optimizer step")
    if job.step_seconds:
        facts.append(f"{step_time(job.step_seconds)} a step")
    if job.ended_at:
        facts.append(f"ended {when(job.ended_at)}")
    elif job.last_progress_at:
        facts.append(f"last progress {last_progress(job, now)}")
    return ", ".join(facts)


def _ranks_row(ranks: list[RankStatus]) -> tuple[str, ...]:
    operations, oldest = [rank.operations for rank in ranks], max(r.oldest_pending_seconds for r in ranks)
    steps = [rank.steps for rank in ranks]
    numbers = ranges(rank.placement.rank for rank in ranks)
    return (
        numbers,
        ranks[0].state,
        _span(min(steps), max(steps)),
        _span(min(operations), max(operations)),
        duration(oldest) if oldest else "",
    )


def _group_row(group: GroupStatus) -> tuple[str, ...]:
    name = f"{group.name[:12]} ({group.description})" if group.description else group.name[:12]
    return name, group.backend, ranges(group.members, 4), _span(group.lowest_sequence, group.highest_sequence)


def _span(low: int, high: int) -> str:
    return f"{low}" if low == high else f"{low} to {high}"
