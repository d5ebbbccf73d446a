"""Chooses what the overview shows: one job's or all, what a search finds, and one page of each list."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlencode

from rankwatch.daemon.serve.search_terms import MAX_SEARCH_CHARS, Record, terms_of
from rankwatch.history.job_report import Story, stories
from rankwatch.history.owners import is_named
from rankwatch.present.html.overview import EarlierJob, Overview, Paging, WatchedJob, earlier_job, job_cards
from rankwatch.present.names import hosts_of
from rankwatch.present.text import count
from rankwatch.present.views.conditions import Condition, kind_condition, outcome_condition
from rankwatch.present.views.endings import last_fault, was_never_over
from rankwatch.present.views.incident import incident_entry
from rankwatch.present.views.parts import utc_time
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident

INCIDENTS_PER_PAGE = 25
JOBS_PER_PAGE = 10

_ALSO_CALLED = {Condition.HUNG: "hangs", Condition.CRASHED: "crashes failed"}
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Selection:
    """The fields are the overview's query parameters."""

    job: str = ""
    q: str = ""
    page: int = 0
    jobs_page: int = 0

    def paged(
        self, items: Sequence[_Item], size: int, noun: str, parameter: str, anchor: str
    ) -> tuple[Sequence[_Item], Paging]:
        """A page past the last is the last, since old records are deleted."""

        def link(page: int) -> str:
            fields = dataclasses.asdict(self) | {parameter: page}
            return f"?{urlencode({name: value for name, value in fields.items() if value})}#{anchor}"

        pages = -(-len(items) // size) or 1
        page = min(max(getattr(self, parameter), 1), pages)
        total = count(len(items), noun) + " found" * bool(self.q)
        return items[(page - 1) * size :][:size], Paging(total, page, pages, link)


def choose(
    selection: Selection,
    host: str,
    own_jobs_only: bool,
    jobs: Iterable[WatchedJob],
    newest_first: Iterable[Incident],
    attempts: Iterable[Attempt],
    now: float = 0.0,
) -> Overview:
    """Open incidents come first."""
    jobs, terms = list(jobs), terms_of(selection.q, now)
    cards = job_cards([each for each in jobs if is_named(each.job.name, each.job.owner, selection.job)])
    current = {card.job.run: card.view.condition for card in cards}
    found = [each for each in newest_first if is_named(each.job, each.owner, selection.job)]
    by_run: defaultdict[str, list[Incident]] = defaultdict(list)
    for incident in found:
        by_run[incident.run].append(incident)
    told = [story for story in stories(attempts) if is_named(story[-1].job, story[-1].owner, selection.job)]

    def listed(story: Story) -> EarlierJob:
        last = story[-1]
        fault = None if last.state == "finished" else last_fault(by_run[last.run])
        return earlier_job(last, current.get(last.run) or outcome_condition(last.state), fault)

    def is_found(record: Record) -> bool:
        return all(term(record) for term in terms)

    if terms:
        crashed = {each.run for story in told for each in story if each.state == "failed"}
        found = [each for each in found if is_found(_of_incident(each, each.run in crashed, now))]
        told = [story for story in told if is_found(_of_job(story, listed(story), by_run))]
    else:
        told = [story for story in told if not any(each.run in current for each in story)]
    found.sort(key=lambda each: not each.open)
    incidents, incident_pages = selection.paged(found, INCIDENTS_PER_PAGE, "incident", "page", "incidents")
    earlier, job_pages = selection.paged(told, JOBS_PER_PAGE, "job", "jobs_page", "earlier")
    return Overview(
        host=host,
        own_jobs_only=own_jobs_only,
        only_job=selection.job,
        search=selection.q,
        max_search_chars=MAX_SEARCH_CHARS,
        jobs=cards,
        others_running=sum(each.job.state == "running" and each.job.run not in current for each in jobs),
        incidents=[incident_entry(each, utc_time, now) for each in incidents],
        incident_pages=incident_pages,
        earlier=list(map(listed, earlier)),
        job_pages=job_pages,
    )


def _of_incident(incident: Incident, has_crashed: bool, now: float) -> Record:
    """`has_crashed` is about its job."""
    entry, condition = incident_entry(incident, utc_time, now), kind_condition(incident.kind)
    words = [entry.id, entry.kind, entry.severity, entry.full_job, entry.summary, entry.over, entry.blame]
    words += "open" if incident.open else "closed", entry.opened, entry.closed, *hosts_of(incident)
    words.append(_words(condition))
    if (
        condition is not Condition.SLOW
        and was_never_over(incident)
        and (has_crashed or entry.kind == "exited")
    ):
        words.append(Condition.CRASHED.word)
    return Record(
        " ".join(words).casefold(),
        {*incident.culprits, *incident.suspects},
        incident.step if incident.HasField("step") else None,
        incident.opened_at,
        max(incident.opened_at, incident.closed_at, now if incident.open else 0),
    )


def _of_job(story: Story, job: EarlierJob, by_run: defaultdict[str, list[Incident]]) -> Record:
    """It also has the hosts and ranks that its incidents name."""
    incidents = [each for attempt in story for each in by_run[attempt.run]]
    words = [job.name, _words(job.condition), job.reason, *job.facts, *(each.run for each in story)]
    words += (host for each in incidents for host in hosts_of(each))
    words += (_words(kind_condition(each.kind)) for each in incidents if each.id == job.incident)
    ranks = {number for each in incidents for number in (*each.culprits, *each.suspects)}
    if crashed := re.match(r"ranks? (\d{1,9})\b", story[-1].crash):
        ranks |= set() if job.incident else {int(crashed[1])}
    return Record(
        " ".join(words).casefold(),
        ranks,
        story[-1].steps,
        story[0].started_at or story[-1].until,
        story[-1].until,
    )


def _words(condition: Condition) -> str:
    return f"{condition.word} {_ALSO_CALLED.get(condition, '')}"
