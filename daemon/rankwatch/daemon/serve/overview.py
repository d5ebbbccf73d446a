"""Copies out of the running sidecar what the overview shows of each job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.serve.status import describe_jobs
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.history.clock import Now
from rankwatch.history.owners import Caller
from rankwatch.present.html.heat_map import RankView
from rankwatch.present.html.overview import WatchedJob
from rankwatch.present.views.endings import was_never_over
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident, Job, RankStatus


def watched_jobs(sidecar: Sidecar, now: Now, caller: Caller) -> Iterator[WatchedJob]:
    by_run = defaultdict(list)
    for incident in sidecar.registry.incidents(caller):
        by_run[incident.run].append(incident)
    own = {run.incident_key: run for run in sidecar.runs}
    for job in describe_jobs(sidecar, "", now, caller):
        run, lead = own.get(job.run), sidecar.leadership.leads.get(job.run)
        keys = dict.fromkeys([job.run, run.id] if run else [job.run])
        incidents = _current(job, [incident for key in keys for incident in by_run[key]])
        attempt = sidecar.registry.attempts.get(job.run)
        # Both times are the lead's, whose clock need not agree with this host's.
        still = max(attempt.until - attempt.last_progress_at, 0) if attempt and job.last_progress_at else None
        known = {rank.number: rank for rank in _led_ranks(lead.led, now)} if lead else {}
        known |= {rank.placement.rank: _own_rank(rank) for rank in job.ranks}
        known = _without_pauses(known, attempt) if attempt and attempt.pauses else known
        since = lead.led.job.first_heard_at if lead else own[job.run].started_at
        until = (lead.ended_at if lead else own[job.run].ended_at) or now.monotonic
        seconds = attempt.until - attempt.started_at - attempt.split.suspended if attempt else until - since
        yield WatchedJob(job, incidents, still, known, seconds, bool(lead), now.wall)


def _current(job: Job, incidents: Sequence[Incident]) -> list[Incident]:
    """Those that are open, or that the job never came back from."""
    return [each for each in incidents if each.open or (job.state != "running" and was_never_over(each))]


def _without_pauses(ranks: dict[int, RankView], attempt: Attempt) -> dict[int, RankView]:
    """A rank's own count has all waits for it, but the account charges none that were for its work."""
    lost = {each.rank: each.seconds for each in attempt.lost_to_ranks}
    return {n: rank._replace(caused=min(rank.caused, lost.get(n, 0.0))) for n, rank in ranks.items()}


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
