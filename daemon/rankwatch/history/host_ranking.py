"""Ranks hosts by what they have cost across jobs, and says which of them a scheduler should leave out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from networkx.utils import UnionFind

from rankwatch.common.failures import is_contained_error, proves_faulty_hardware
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.model.hardware import CONTAINED_XID
from rankwatch.diagnosis.timing.timeline import LEAST_LOSS_SECONDS
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.owners import owner_key
from rankwatch.present.names import hosts_of, owner_name
from rankwatch.present.text import count
from rankwatch.present.views.conditions import is_hang
from rankwatch.present.views.hosts import HostRecord
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

_KINDS_A_HOST_CAN_CAUSE = ("exited", "failed", "absent", "stuck", "straggler")
_LINK_EVENTS = ("nvlink_down", "nvlink_errors", "port_down", "port_errors")


def rank_hosts(
    incidents: Iterable[Incident],
    reports: Iterable[JobReport],
    min_jobs: int,
    is_own: Callable[[Owner], bool],
) -> list[HostRecord]:
    """Worst first. Both may hold several copies of one thing. `is_own` says for whom the list is made."""
    found, stories = _distinct_incidents(incidents), _distinct_reports(reports)
    records: dict[str, HostRecord] = {}
    finished = {
        (owner_key(report.owner), each.run)
        for report in stories
        for each in report.attempts
        if each.state == "finished"
    }
    passed = {
        _key(each) for each in found if _has_passed(each, (owner_key(each.owner), each.run) in finished)
    }
    losses, found = (
        list(_losses(found, stories, passed)),
        [each for each in found if _key(each) not in passed],
    )
    for host, seconds in losses:
        records.setdefault(host, HostRecord(host)).lost_seconds += seconds
    by_host = defaultdict(list)
    for incident in found:
        for host in {*hosts_of(incident), *_faulty_hardware(incident)}:
            by_host[host].append(incident)
    jobs, moving = _jobs(found, stories), _faults_that_move(found)
    for host, named in by_host.items():
        record = records.setdefault(host, HostRecord(host))
        hardware = [each for each in named if host in _faulty_hardware(each)]
        blamed = [each for each in named if host in (*_culprits_hosts(each), *_faulty_hardware(each))]
        faults = [each for each in blamed if _may_be_the_hosts(each) and _fault_key(each) not in moving]
        record.incidents, record.suspected = len(blamed), len(named) - len(blamed)
        record.jobs = len({jobs[_key(each)] for each in blamed})
        record.fault_jobs = len({jobs[_key(each)] for each in faults})
        record.hardware, record.last_at = len(hardware), named[0].opened_at
        record.incident_ids = [each.id for each in named]
        record.reason = _reason(host, _credible(hardware, is_own), _credible(faults, is_own), jobs, min_jobs)
        if not record.reason and (evidence := _reason(host, hardware, faults, jobs, min_jobs)):
            record.doubt = f"only {owner_name((hardware or faults)[0].owner)}'s jobs say so ({evidence})"
        record.exclude = bool(record.reason)
    return sorted(records.values(), key=lambda r: (not r.exclude, -r.jobs, -r.lost_seconds, r.host))


def _credible(evidence: list[Incident], is_own: Callable[[Owner], bool]) -> list[Incident]:
    """A job can report anything of any host, so another owner's word needs that of a second."""
    if len({owner_key(each.owner) for each in evidence}) > 1:
        return evidence
    return [each for each in evidence if is_own(each.owner)]


def _reason(
    host: str, hardware: list[Incident], faults: list[Incident], jobs: dict[object, object], min_jobs: int
) -> str:
    if hardware:
        return f"hardware: {_faulty_hardware(hardware[0])[host]}"
    different = len({jobs[_key(each)] for each in faults})
    return f"faults in {count(different, 'different job')}" if different >= min_jobs else ""


def _key(incident: Incident) -> object:
    """Here and below, what one owner's records say never replaces or joins another's."""
    return owner_key(incident.owner), incident.id


def _distinct_incidents(incidents: Iterable[Incident]) -> list[Incident]:
    """Newest first. Of copies, the one that was last brought up to date."""
    best_last = sorted(incidents, key=lambda each: (not each.mirrored, each.updated_at))
    return sorted({_key(each): each for each in best_last}.values(), key=lambda each: -each.opened_at)


def _distinct_reports(reports: Iterable[JobReport]) -> list[JobReport]:
    """A host knows only the attempts that it had a part in, so copies can differ in their id."""

    def completeness(report: JobReport) -> tuple[int, bool, float]:
        return len(report.attempts), not any(each.mirrored for each in report.attempts), report.until

    chosen, seen = [], set[object]()
    for report in sorted(reports, key=completeness, reverse=True):
        if seen.isdisjoint(runs := {(owner_key(report.owner), attempt.run) for attempt in report.attempts}):
            chosen.append(report)
            seen |= runs
    return chosen


def _has_passed(incident: Incident, job_has_finished: bool = False) -> bool:
    """It was a wait that ended by itself, and no fault of hardware explains it."""
    has_ended = job_has_finished or was_closed_as(incident, CloseReason.JOB_MOVED_ON)
    return is_hang(incident.kind) and has_ended and not _faulty_hardware(incident)


def _losses(
    incidents: Sequence[Incident], reports: Sequence[JobReport], passed: set[object]
) -> Iterator[tuple[str, float]]:
    """A job's report also has the waits that were too short for an incident."""
    by_run = defaultdict(list)
    for incident in incidents:
        by_run[owner_key(incident.owner), incident.run].append(incident)
    for report in reports:
        own = [each for attempt in report.attempts for each in by_run[owner_key(report.owner), attempt.run]]
        yield from _losses_of_job(report, {each.id: each for each in (*report.incidents, *own)}.values())
    accounted = {attempt.run for report in reports for attempt in report.attempts}
    for incident in incidents:
        if incident.run not in accounted and _key(incident) not in passed:
            yield from _shares(incident)


def _losses_of_job(report: JobReport, incidents: Iterable[Incident]) -> Iterator[tuple[str, float]]:
    """Earlier releases did not store which hangs a job came back from, but its incidents and its end tell."""
    has_finished = all(each.state == "finished" for each in report.attempts)
    passed, explained = defaultdict[str, float](float), defaultdict[str, float](float)
    for incident in (each for each in incidents if is_hang(each.kind)):
        for host, seconds in _shares(incident):
            if host in _faulty_hardware(incident):
                explained[host] += seconds
            elif _has_passed(incident):
                passed[host] += seconds
    for loss in report.lost_to_hosts:
        recovered = loss.hang_seconds if has_finished else loss.recovered_seconds or passed[loss.host]
        seconds = loss.seconds - max(min(recovered, loss.hang_seconds - explained[loss.host]), 0)
        if loss.host and seconds >= LEAST_LOSS_SECONDS:
            yield loss.host, seconds


def _shares(incident: Incident) -> Iterator[tuple[str, float]]:
    seconds, hosts = incident.lost_seconds or incident.evidence.waited_seconds, _culprits_hosts(incident)
    return ((host, seconds / len(hosts)) for host in hosts if 0 < seconds < 1e12)


def _culprits_hosts(incident: Incident) -> list[str]:
    return hosts_of(incident) if incident.culprits else []


def _faulty_hardware(incident: Incident) -> dict[str, str]:
    """By host, the evidence in words."""
    if incident.points_at != "hardware" or _rests_on_a_contained_error(incident):
        return {}
    events = [each for each in incident.evidence.hardware if each.points_at == "hardware" and each.host]
    events = [each for each in events if each.xid != CONTAINED_XID]
    # A GPU that fails takes its neighbours' links down.
    if of_gpus := [each for each in events if each.kind not in _LINK_EVENTS]:
        return {each.host: each.text for each in reversed(of_gpus)}
    found = {each.host: each.text for each in reversed(events)}
    found = found or dict.fromkeys(_culprits_hosts(incident), incident.summary)  # an error's text proved it
    return found if len(found) == 1 else {}  # links that fail on several hosts share a switch


def _rests_on_a_contained_error(incident: Incident) -> bool:
    """Incidents of earlier releases took that for a fault of the host that reported it."""
    if xids := {each.xid for each in incident.evidence.hardware if each.points_at == "hardware"}:
        return xids == {CONTAINED_XID} and not proves_faulty_hardware(incident.summary)
    return is_contained_error(incident.summary)


def _may_be_the_hosts(incident: Incident) -> bool:
    may_pass = incident.severity != "critical" and (
        incident.open or was_closed_as(incident, CloseReason.JOB_MOVED_ON)
    )
    return (
        incident.kind in _KINDS_A_HOST_CAN_CAUSE
        and incident.points_at != "code"
        and not _rests_on_a_contained_error(incident)
        and (incident.kind == "straggler" or not may_pass)
        # Rank 0 has work of its own, and schedulers tend to give it the same host.
        and list(incident.culprits) != [0]
        # What hits several hosts at once is something that they share.
        and len(_culprits_hosts(incident)) == 1
        and not any(rank.inspection.oom_kills for rank in incident.evidence.ranks)
    )


def _slurm_job(incident: Incident) -> str:
    own = (rank.placement.slurm_job for rank in incident.evidence.ranks if rank.job in ("", incident.job))
    return next(filter(None, own), "")


def _fault_key(incident: Incident) -> object:
    """The same for a job that is submitted again and fails in the same way."""
    slurm_job = _slurm_job(incident)
    name = incident.job.removesuffix(f"-{slurm_job}") if slurm_job else incident.job
    return owner_key(incident.owner), name, incident.kind, tuple(incident.culprits)


def _faults_that_move(incidents: Iterable[Incident]) -> set[object]:
    """They follow their rank from host to host."""
    hosts = defaultdict(set)
    for incident in incidents:
        hosts[_fault_key(incident)].update(_culprits_hosts(incident))
    return {key for key, seen_on in hosts.items() if len(seen_on) > 1}


def _jobs(incidents: Sequence[Incident], reports: Iterable[JobReport]) -> dict[object, object]:
    """By incident. Whatever suggests that two runs are one job makes them one."""
    same: UnionFind[object] = UnionFind()
    for report in reports:
        same.union(*((owner_key(report.owner), "run", attempt.run) for attempt in report.attempts))
    for each in incidents:
        names = {"run": each.run, "launch": each.launch, "name": each.job, "slurm": _slurm_job(each)}
        same.union(
            _key(each),
            _fault_key(each),
            *((owner_key(each.owner), *pair) for pair in names.items() if pair[1]),
        )
    return {_key(each): same[_key(each)] for each in incidents}
