"""What `status`, `incidents` and `doctor` print."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.text import Text

from rankwatch.cli.render.explanation import Parts, colour
from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.proto.text import count, duration, ranges
from rankwatch.proto.v1.query_pb2 import GetSidecarResponse, GroupStatus, Incident, Job, RankStatus

MAX_GROUPS_SHOWN = 12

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
        yield text("No job is being watched. Start one with `rankwatch run -- COMMAND`, or with RANKWATCH=1.")
    for job in jobs:
        yield BLANK
        yield from _job(job, [incident for incident in open_incidents if incident.run == job.run])


def incidents(found: Sequence[Incident]) -> Parts:
    if not found:
        yield text("No incidents.")
        return
    rows = (
        (
            each.id,
            when(each.opened_at),
            each.job,
            each.kind,
            text(each.severity, colour(each)) if each.open else text("closed", "dim"),
            ranges(each.culprits, 3) or (f"({ranges(each.suspects, 3)}?)" if each.suspects else ""),
            each.summary,
        )
        for each in found
    )
    grid = table(("id", "opened", "job", "kind", "state", "culprits", "summary"), rows)
    for column in grid.columns[:-1]:
        column.no_wrap = True
    yield grid


def doctor(results: Sequence[Result]) -> Parts:
    grid = table(("", "", ""), ((text(r.state, _STATE_STYLES[r.state]), r.subject, r.text) for r in results))
    grid.columns[0].no_wrap = grid.columns[1].no_wrap = True
    yield grid


def _job(job: Job, open_incidents: Sequence[Incident]) -> Parts:
    watched = job.watched_ranks
    facts = (
        f"  {job.state}  {watched:,} of {count(job.world_size, 'rank')} watched  since {when(job.started_at)}"
    )
    yield Text.assemble(text(job.name, "bold"), facts, text(f"  led by {job.lead}" if job.lead else ""))
    for each in open_incidents:
        yield indented(
            Text.assemble(text(f"{each.kind} {each.id}", f"bold {colour(each)}"), "  ", text(each.summary))
        )
    by_state: dict[str, list[RankStatus]] = defaultdict(list)
    for rank in job.ranks:
        by_state[rank.state].append(rank)
    yield indented(
        table(("ranks", "state", "operations", "oldest pending"), map(_ranks_row, by_state.values()))
    )
    groups = sorted(job.groups, key=lambda group: group.lowest_sequence - group.highest_sequence)
    if groups:
        yield indented(
            table(("group", "backend", "members", "sequence"), map(_group_row, groups[:MAX_GROUPS_SHOWN]))
        )
    if groups[MAX_GROUPS_SHOWN:]:
        yield indented(text(f"({count(len(groups) - MAX_GROUPS_SHOWN, 'more group')}: see --json)", "dim"))
    yield from (indented(text(f"Cannot be seen: {reason}.", "yellow")) for reason in job.blind_spots)


def _ranks_row(ranks: list[RankStatus]) -> tuple[str, ...]:
    operations, oldest = [rank.operations for rank in ranks], max(r.oldest_pending_seconds for r in ranks)
    numbers = ranges(rank.placement.rank for rank in ranks)
    return (
        numbers,
        ranks[0].state,
        _span(min(operations), max(operations)),
        duration(oldest) if oldest else "",
    )


def _group_row(group: GroupStatus) -> tuple[str, ...]:
    name = f"{group.name[:12]} ({group.description})" if group.description else group.name[:12]
    return name, group.backend, ranges(group.members, 4), _span(group.lowest_sequence, group.highest_sequence)


def _span(low: int, high: int) -> str:
    return f"{low}" if low == high else f"{low} to {high}"
