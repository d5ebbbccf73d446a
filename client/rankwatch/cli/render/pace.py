"""How a job is getting on, for `status` and `top`, in the word that the page has for it."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from rankwatch.cli.render.terminal import text
from rankwatch.daemon.serve.page.conditions import job_condition
from rankwatch.present.text import duration
from rankwatch.proto.v1.query_pb2 import Incident, Job

_STYLES = {"bad": "bold red", "warn": "yellow", "quiet": "dim"}


def condition(job: Job, open_incidents: Iterable[Incident], now: float) -> Text:
    if job.state != "running" and not job.outcome:  # as from a sidecar of an earlier release
        return text(job.state, "dim")
    own = [each for each in open_incidents if each.run == job.run or each.id in job.open_incidents]
    found = job_condition(job, own, now - job.last_progress_at if job.last_progress_at else None)
    return text(found.name.lower(), _STYLES.get(found.tone, ""))


def last_progress(job: Job, now: float) -> str:
    return f"{duration(max(now - job.last_progress_at, 0))} ago" if job.last_progress_at else ""
