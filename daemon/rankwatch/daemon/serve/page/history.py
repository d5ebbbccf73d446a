"""Searches a sidecar's incidents and its earlier jobs, and cuts the incidents into pages."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from urllib.parse import urlencode

from rankwatch.history.job_report import stories
from rankwatch.history.owners import is_named
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident

INCIDENTS_PER_PAGE = 25
MAX_EARLIER_JOBS = 10
MAX_SEARCH_CHARS = 200


@dataclass(frozen=True)
class Selection:
    """The fields are the overview's query parameters."""

    job: str = ""
    q: str = ""
    page: int = 1

    def link(self, page: int) -> str:
        fields = dataclasses.asdict(self) | {"page": page}
        return f"?{urlencode({name: value for name, value in fields.items() if value})}#incidents"

    def finds(self, *texts: str) -> bool:
        searched = " ".join(texts).casefold()
        return all(word in searched for word in self.q[:MAX_SEARCH_CHARS].casefold().split())


@dataclass(frozen=True)
class History:
    incidents: list[Incident]
    page: int
    pages: int
    total: int


def history(newest_first: Iterable[Incident], selection: Selection) -> History:
    """Open incidents come first. A page past the last is the last, since old incidents are deleted."""
    found = sorted(
        (
            each
            for each in newest_first
            if is_named(each.job, each.owner, selection.job) and selection.finds(*_texts(each))
        ),
        key=lambda each: not each.open,
    )
    pages = -(-len(found) // INCIDENTS_PER_PAGE) or 1
    page = min(max(selection.page, 1), pages)
    return History(found[(page - 1) * INCIDENTS_PER_PAGE :][:INCIDENTS_PER_PAGE], page, pages, len(found))


def earlier_jobs(attempts: Iterable[Attempt], shown: Collection[str], selection: Selection) -> list[Attempt]:
    """The last attempt of each job that has no run among those `shown`."""
    lasts = (story[-1] for story in stories(attempts) if not any(each.run in shown for each in story))
    found = [
        last
        for last in lasts
        if is_named(last.job, last.owner, selection.job) and selection.finds(last.job, last.run)
    ]
    return found[:MAX_EARLIER_JOBS]


def _texts(incident: Incident) -> tuple[str, ...]:
    state = "open" if incident.open else "closed"
    return (
        incident.id,
        incident.job,
        incident.kind,
        incident.severity,
        state,
        incident.summary,
        *incident.hosts,
    )
