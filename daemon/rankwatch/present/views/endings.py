"""How incidents and jobs have ended, from what is stored of them."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.proto.v1.query_pb2 import Incident

_WITH_THE_JOB = {
    each.value for each in (CloseReason.JOB_ENDED, CloseReason.JOB_STOPPED, CloseReason.JOB_SILENT)
}


def was_never_over(incident: Incident) -> bool:
    """It is open, or only the end of its job closed it. The first release gave the reason only in words."""
    if incident.close_reason:
        return incident.close_reason in _WITH_THE_JOB
    return incident.closed_because != "the job moved on"


def last_fault(incidents: Iterable[Incident]) -> Incident | None:
    """Of those of one attempt, what it ended with."""
    faults = (each for each in incidents if was_never_over(each) and not policy_of(each.kind).is_about_pace)
    return max(faults, key=lambda each: each.opened_at, default=None)
