"""Chooses what the overview shows: one job's or all, what a search finds, and one page of the incidents."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlencode

from rankwatch.history.job_report import stories
from rankwatch.history.owners import is_named
from rankwatch.present.html.overview import Overview, WatchedJob, earlier_job, job_cards
from rankwatch.present.views.incident import incident_entry
from rankwatch.present.views.parts import utc_time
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

    def finds(self, record: Incident | Attempt, *texts: str) -> bool:
        searched, words = (
            " ".join([record.job, *texts]).casefold(),
            self.q[:MAX_SEARCH_CHARS].casefold().split(),
        )
        return is_named(record.job, record.owner, self.job) and all(word in searched for word in words)


def choose(
    selection: Selection,
    host: str,
    own_jobs_only: bool,
    jobs: Iterable[WatchedJob],
    newest_first: Iterable[Incident],
    attempts: Iterable[Attempt],
) -> Overview:
    """Open incidents come first. A page past the last is the last, since old incidents are deleted."""
    shown = [each for each in jobs if is_named(each.job.name, each.job.owner, selection.job)]
    runs = {each.job.run for each in shown}
    lasts = (story[-1] for story in stories(attempts) if not any(each.run in runs for each in story))
    earlier = [last for last in lasts if selection.finds(last, last.run)]
    found = [each for each in newest_first if selection.finds(each, *_texts(each))]
    found.sort(key=lambda each: not each.open)
    pages = -(-len(found) // INCIDENTS_PER_PAGE) or 1
    page = min(max(selection.page, 1), pages)
    listed = found[(page - 1) * INCIDENTS_PER_PAGE :][:INCIDENTS_PER_PAGE]
    return Overview(
        host=host,
        own_jobs_only=own_jobs_only,
        only_job=selection.job,
        search=selection.q,
        max_search_chars=MAX_SEARCH_CHARS,
        jobs=job_cards(shown),
        earlier=list(map(earlier_job, earlier[:MAX_EARLIER_JOBS])),
        incidents=[incident_entry(each, utc_time) for each in listed],
        total=len(found),
        page=page,
        pages=pages,
        link=selection.link,
    )


def _texts(each: Incident) -> tuple[str, ...]:
    return each.id, each.kind, each.severity, "open" if each.open else "closed", each.summary, *each.hosts
