"""What the overview says of each job. It is copied out of the sidecar, so another thread may render it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.serve.page.conditions import Condition, job_condition
from rankwatch.daemon.serve.page.heat_map import RankView
from rankwatch.daemon.serve.status import describe_jobs
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.history.clock import Now
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.owners import Caller, is_named
from rankwatch.proto.v1.query_pb2 import Incident, Job, ListIncidentsRequest, RankStatus


@dataclass(frozen=True)
class JobView:
    job: Job
    condition: Condition
    incidents: list[Incident]
    still_seconds: float | None  # since its last progress
    known_ranks: dict[int, RankView]
    watched_seconds: float
    is_lead: bool

    @functools.cached_property
    def ranks(self) -> list[RankView]:
        """All of the job's. They may be many, so this waits for the thread that renders them."""
        return _with_roles(self.job, self.known_ranks, self.incidents, self.condition)

    def own_ranks_by_state(self) -> dict[str, list[RankStatus]]:
        found = defaultdict(list)
        for rank in self.job.ranks:
            found[self.ranks[rank.placement.rank].state].append(rank)
        return found


def view_jobs(sidecar: Sidecar, name: str, now: Now, caller: Caller) -> list[JobView]:
    """Running jobs first and the worst of them on top, then the others from the one that ended last."""
    by_run = defaultdict(list)
    for entry in sidecar.registry.select(ListIncidentsRequest(job=name), caller):
        by_run[entry.incident.run].append(entry.incident)
    own = {run.incident_key: run for run in sidecar.runs}
    views = []
    for job in (
        job for job in describe_jobs(sidecar, "", now, caller) if is_named(job.name, job.owner, name)
    ):
        run, lead = own.get(job.run), sidecar.leadership.leads.get(job.run)
        keys = dict.fromkeys([job.run, run.id] if run else [job.run])
        incidents = _current(job, [incident for key in keys for incident in by_run[key]])
        attempt = sidecar.registry.attempts.get(job.run)
        # Both times are the lead's, whose clock need not agree with this host's.
        still = max(attempt.until - attempt.last_progress_at, 0) if attempt and job.last_progress_at else None
        condition = job_condition(job, incidents, still)
        known = {rank.number: rank for rank in _led_ranks(lead.led, now)} if lead else {}
        known |= {rank.placement.rank: _own_rank(rank) for rank in job.ranks}
        since = lead.led.job.first_heard_at if lead else own[job.run].started_at
        until = (lead.ended_at if lead else own[job.run].ended_at) or now.monotonic
        seconds = attempt.until - attempt.started_at - attempt.split.suspended if attempt else until - since
        views.append(JobView(job, condition, incidents, still, known, seconds, bool(lead)))
    order = list(Condition)
    return sorted(
        views, key=lambda view: (view.job.state != "running", -view.job.ended_at, order.index(view.condition))
    )


def _current(job: Job, incidents: Sequence[Incident]) -> list[Incident]:
    """Those that are open, or that the job never came back from. Faults come before those about pace."""
    ends = (CloseReason.JOB_ENDED, CloseReason.JOB_STOPPED, CloseReason.JOB_SILENT)
    current = (
        each
        for each in incidents
        if each.open or (job.state != "running" and any(was_closed_as(each, end) for end in ends))
    )
    return sorted(current, key=lambda each: (policy_of(each.kind).is_about_pace, each.severity != "critical"))


def _own_rank(rank: RankStatus) -> RankView:
    return RankView(rank.placement.rank, rank.placement.host, rank.state, rank.caused_wait_seconds)


def _led_ranks(led: LedJob, now: Now) -> Iterator[RankView]:
    """Outside a fault a lead hears only how each host is, and not each rank."""
    for host in led.hosts.values():
        is_live = host.is_live(now.monotonic, led.job.silent_after)
        state = "left" if host.status.has_ended else "running" if is_live else "silent"
        for number in host.ranks:
            yield RankView(
                number, led.job.ranks[number].placement.host, state, led.attribution.caused(number)
            )


def _with_roles(
    job: Job, known: dict[int, RankView], incidents: Sequence[Incident], condition: Condition
) -> list[RankView]:
    is_running = job.state == "running"
    named = {number: "suspect" for each in incidents for number in each.suspects}
    named |= {number: "culprit" for each in incidents for number in each.culprits}
    faults = [each for each in incidents if is_running and not policy_of(each.kind).is_about_pace]
    waiting = {number for each in faults for number in each.waiting}
    hosts = {
        rank.placement.rank: rank.placement.host
        for each in incidents
        for rank in each.evidence.ranks
        if rank.job in ("", job.name) and rank.placement.rank in named
    }
    ranks = []
    for number in range(job.world_size):
        rank = known.get(number) or RankView(number, hosts.get(number, ""))
        state = rank.state
        if number in named:
            state = named[number]
        elif number in waiting and state in ("running", "unknown"):
            state = "waiting"
        elif not is_running and number in known:
            state = "ended"
        elif condition is Condition.FROZEN and state == "running":
            state = "no progress"
        ranks.append(rank if state == rank.state else rank._replace(state=state))
    return ranks
