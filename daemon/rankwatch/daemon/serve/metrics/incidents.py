"""The metrics of incidents that are open, or have just closed."""

from __future__ import annotations

from rankwatch.daemon.serve.metrics.families import Samples
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.runs import KEEP_ENDED_SECONDS
from rankwatch.diagnosis.checks.kinds import KINDS
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.incidents.evidence import placement_of
from rankwatch.proto.v1.query_pb2 import Incident

MAX_CLOSED_INCIDENTS = 64
MAX_CULPRITS_PER_INCIDENT = 64

_WAITS = "absent", "stuck", "idle", "unreachable"
_NOT_FOR_GOOD = CloseReason.JOB_MOVED_ON, CloseReason.SILENCE_ENDED, CloseReason.LEAD_TOOK_OVER


def sample_incidents(samples: Samples, sidecar: Sidecar, names: dict[str, str]) -> None:
    jobs = {run.id: run.job for run in sidecar.runs}
    jobs |= {key: lead.led.job for key, lead in sidecar.leadership.leads.items()}
    for incident in sidecar.registry.open_incidents():
        if not incident.mirrored and (job := jobs.get(incident.run)):
            labels = names.get(incident.run, incident.job), incident.kind, incident.severity
            samples.add("open_incidents", 1, *labels)
            _sample_hardware(samples, incident, labels[0])
            is_fault = _is_fault(incident, sidecar)
            for number in incident.culprits[:MAX_CULPRITS_PER_INCIDENT]:
                culprit = str(number), placement_of(job, number).host
                samples.add("open_incident_culprit", 1, *labels, *culprit)
                if is_fault:
                    samples.put("fault_culprit", 1, labels[0], incident.kind, *culprit)
    # A crash ends its job, and so closes its incident, sooner than the next scrape.
    for incident in sidecar.registry.incidents()[:MAX_CLOSED_INCIDENTS]:
        name = names.get(incident.run, incident.job)
        recent = not incident.open and sidecar.checked.wall - incident.closed_at < KEEP_ENDED_SECONDS
        if recent and not incident.mirrored:
            _sample_closed(samples, incident, name, _is_fault(incident, sidecar))
    for kind in KINDS:
        samples.put("incidents_total", sidecar.registry.opened[kind], kind)


def _sample_closed(samples: Samples, incident: Incident, job: str, is_fault: bool) -> None:
    _sample_hardware(samples, incident, job)
    for where in (each.placement for each in incident.evidence.ranks if each.role == "culprit"):
        blamed = job, incident.kind, str(where.rank), where.host
        if incident.severity == "critical":
            samples.put("closed_incident_culprit", 1, *blamed)
        if is_fault:
            samples.put("fault_culprit", 1, *blamed)


def _is_fault(incident: Incident, sidecar: Sidecar) -> bool:
    """A wait is none while it may yet end by itself, since Prometheus could not take that back."""
    if incident.kind not in _WAITS or incident.points_at == "hardware":
        return True
    attempt = sidecar.registry.attempts.get(incident.run)
    has_passed = any(was_closed_as(incident, reason) for reason in _NOT_FOR_GOOD)
    return not (incident.open or has_passed or (attempt and attempt.state in ("running", "finished")))


def _sample_hardware(samples: Samples, incident: Incident, job: str) -> None:
    for each in incident.evidence.hardware:
        where = each.host, str(each.rank) if each.HasField("rank") else "", each.device
        what = each.kind, str(each.xid or ""), each.points_at
        samples.put("incident_hardware_event", 1, job, incident.kind, *where, *what)
