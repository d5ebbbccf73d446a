"""What the overview holds: a card for each job, a page of incidents, and earlier jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.present.html.heat_map import HeatMap, RankView, heat_map
from rankwatch.present.names import job_name
from rankwatch.present.text import count, sentence, step_time
from rankwatch.present.views.conditions import Condition
from rankwatch.present.views.incident import IncidentEntry, incident_entry
from rankwatch.present.views.job import JobView, view_job
from rankwatch.present.views.parts import given, utc_time
from rankwatch.present.views.pauses import is_awaited
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident, Job


@dataclass(frozen=True)
class WatchedJob:
    """What a sidecar knows of a job. It is a copy, so another thread may draw it."""

    job: Job
    incidents: Sequence[Incident]  # open, or what it never came back from
    still_seconds: float | None  # since its last progress
    ranks: Mapping[int, RankView]  # as far as they are known
    watched_seconds: float
    is_lead: bool
    now: float = 0.0


class JobCard(NamedTuple):
    job: Job
    view: JobView
    map: HeatMap
    scope: str


class EarlierJob(NamedTuple):
    run: str
    name: str
    condition: Condition
    facts: list[str]
    reason: str  # for an end that was not clean
    incident: str  # the id of the one that gives the reason


class Paging(NamedTuple):
    total: str
    page: int
    pages: int
    link: Callable[[int], str]  # to a page


@dataclass(frozen=True)
class Overview:
    host: str
    own_jobs_only: bool
    only_job: str
    search: str
    max_search_chars: int
    jobs: list[JobCard]
    others_running: int  # that `only_job` hides
    incidents: list[IncidentEntry]
    incident_pages: Paging
    earlier: list[EarlierJob]  # with a search, the current ones too
    job_pages: Paging


def job_cards(jobs: Sequence[WatchedJob]) -> list[JobCard]:
    """Running jobs first and the worst of them on top, then the others from the one that ended last."""
    cards, order = [], list(Condition)
    for each in jobs:
        view = view_job(each.job, each.incidents, each.still_seconds, each.now, utc_time)
        cards.append(
            JobCard(each.job, view, heat_map([*_ranks(each, view)], each.watched_seconds), _scope(each, view))
        )
    return sorted(
        cards,
        key=lambda card: (card.job.state != "running", -card.job.ended_at, order.index(card.view.condition)),
    )


def earlier_job(last: Attempt, condition: Condition, fault: Incident | None) -> EarlierJob:
    """`fault` is what it ended with."""
    facts = given(
        count(last.world_size, "rank"),
        f"step {last.steps:,}" if last.steps else "",
        f"{step_time(last.step_seconds)} a step" if last.step_seconds else "",
        f"until {utc_time(last.until)}",
    )
    reason = incident_entry(fault, utc_time).summary if fault else last.crash and sentence(last.crash)
    return EarlierJob(
        last.run, job_name(last.job, last.owner), condition, facts, reason, fault.id if fault else ""
    )


def _scope(watched: WatchedJob, view: JobView) -> str:
    job, all_ranks = watched.job, count(watched.job.world_size, "rank")
    if len(job.ranks) == job.world_size:
        return f"All {all_ranks} report here."
    if watched.is_lead:
        return f"This sidecar leads the job, and sees {view.watched} on all hosts."
    seen = (
        f"This sidecar sees only its own {len(job.ranks)} of {all_ranks}, and those that an incident names."
    )
    return f"{seen} The lead, {job.lead}, sees all." if job.lead else seen


def _ranks(watched: WatchedJob, view: JobView) -> Iterator[RankView]:
    job, is_running = watched.job, watched.job.state == "running"
    faults = [each for each in watched.incidents if is_running and not policy_of(each.kind).is_about_pace]
    waiting = {number for each in faults for number in each.waiting}
    hosts = {
        rank.placement.rank: rank.placement.host
        for each in watched.incidents
        for rank in each.evidence.ranks
        if rank.job in ("", job.name) and rank.placement.rank in view.roles
    }
    errand = job.pause.errand
    if is_running and is_awaited(job) and errand.rank_count <= len(errand.ranks):
        waiting |= set(range(job.world_size)).difference(errand.ranks)
    for number in range(job.world_size):
        rank = watched.ranks.get(number) or RankView(number, hosts.get(number, ""))
        state = rank.state
        if number in view.roles:
            state = view.roles[number]
        elif number in waiting and state in ("running", "unknown"):
            state = "waiting"
        elif not is_running and number in watched.ranks:
            state = "ended"
        elif view.condition is Condition.FROZEN and state == "running":
            state = "no progress"
        yield rank if state == rank.state else rank._replace(state=state)
