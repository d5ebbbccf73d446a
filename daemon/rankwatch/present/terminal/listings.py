"""What `status`, `incidents` and `hosts` print."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.present.terminal.drawing import BLANK, Parts, Row, block, grid, indented, paragraphs, row, text
from rankwatch.present.text import count, duration
from rankwatch.present.views.hosts import HostRecord
from rankwatch.present.views.incident import incident_entry
from rankwatch.present.views.job import JobView, view_listed_job
from rankwatch.present.views.parts import Line, given, local_time
from rankwatch.proto.v1.query_pb2 import GetSidecarResponse, Incident, Job

MAX_HOSTS_SHOWN = 50

_LAST_COLUMN = slice(-1, None)


def status(
    sidecar: GetSidecarResponse, jobs: Sequence[Job], open_incidents: Sequence[Incident], now: float
) -> Parts:
    yield text(
        f"rankwatch {sidecar.version} on {sidecar.host}  http://{sidecar.http}  {sidecar.socket}", "dim"
    )
    if sidecar.store_problem:
        yield text(f"Incidents are not being saved: {sidecar.store_problem}", "red")
    yield from (text(f"It refused a relay: {why}", "warning") for why in sidecar.refusals[-1:])
    if not jobs:
        whose = "No job of yours" if sidecar.own_jobs_only else "No job"
        yield text(
            f"{whose} is being watched. Start one with `rankwatch run -- COMMAND`, or with RANKWATCH=1."
        )
    yield from paragraphs(
        *(_job(view_listed_job(job, open_incidents, now, local_time), job.lead) for job in jobs)
    )


def _job(job: JobView, lead: str) -> Parts:
    state = Line(job.condition.word, job.condition.tone)
    yield row(
        Line(job.name, "bold"),
        state,
        f"{job.watched} watched",
        f"since {job.started}",
        lead and f"led by {lead}",
    )
    pace = given(
        job.pause,
        f"step {job.steps}" if job.steps else "" if job.is_server else "no optimizer step",
        job.step_time and f"{job.step_time} a step",
        f"ended {job.ended}" if job.ended else job.last_progress and f"last progress {job.last_progress}",
    )
    yield from (indented(text(line)) for line in given(", ".join(pace), job.crash))
    yield from (
        indented(row(Line(f"{each.kind} {each.id}", each.tone), each.summary)) for each in job.incidents
    )
    for content in (job.ranks, job.groups, job.notes):
        yield from block("", content)


def incident_list(found: Sequence[Incident]) -> Parts:
    rows: list[Row] = []
    for each in (incident_entry(incident, local_time) for incident in found):
        state = Line(each.severity, each.tone) if each.is_open else Line("closed", "dim")
        rows.append((each.id, each.opened, each.job, each.kind, state, each.blame, each.told))
    headings = "id", "opened", "job", "kind", "state", "culprits", "summary"
    yield grid(headings, rows, _LAST_COLUMN) if rows else text("No incidents.")


def host_list(records: Sequence[HostRecord], since: float) -> Parts:
    if not records:
        yield text(f"No host has had an incident or cost any time since {local_time(since)}.")
        return
    rows: list[Row] = [
        (
            each.host,
            *(f"{number:,}" for number in (each.incidents, each.jobs, each.suspected)),
            duration(each.lost_seconds),
            f"{each.incident_ids[0]} {local_time(each.last_at)}" if each.incident_ids else "",
            Line(each.reason, "red") if each.exclude else Line(": ".join(given("no", each.doubt)), "dim"),
        )
        for each in records[:MAX_HOSTS_SHOWN]
    ]
    headings = "host", "incidents", "in jobs", "suspected", "lost", "latest incident", "exclude"
    hidden = len(records) - len(rows)
    rest = f" {count(hidden, 'more host')}: see --json." if hidden else ""
    caveat = "A host that is not to be excluded may only have run faulty code."
    yield from (
        grid(headings, rows, _LAST_COLUMN),
        BLANK,
        text(f"Since {local_time(since)}. {caveat}{rest}", "dim"),
    )
