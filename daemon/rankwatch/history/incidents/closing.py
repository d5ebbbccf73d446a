"""Why an incident closed: a name for programs, and a phrase for people."""

from __future__ import annotations

from typing import Protocol

from rankwatch.diagnosis.close_reasons import CloseReason

_PHRASES = {
    CloseReason.JOB_ENDED: "the job ended",
    CloseReason.JOB_MOVED_ON: "the job moved on",
    CloseReason.JOB_STOPPED: "the job was stopped",
    CloseReason.JOB_SILENT: "the job stopped reporting",
    CloseReason.SILENCE_ENDED: "the silence ended",
    CloseReason.LEAD_TOOK_OVER: "the lead judges the job",
}
# The first release wrote only these. They must stay, however the phrases above change.
_OF_THE_FIRST_RELEASE = {"the job ended": CloseReason.JOB_ENDED, "the job moved on": CloseReason.JOB_MOVED_ON}


class Closable(Protocol):
    """An Incident."""

    open: bool
    gathering: bool
    close_reason: str
    closed_because: str
    closed_at: float
    updated_at: float


def mark_closed(incident: Closable, reason: CloseReason, wall_time: float) -> None:
    incident.open = incident.gathering = False
    incident.close_reason, incident.closed_because = reason.value, _PHRASES[reason]
    incident.closed_at = incident.updated_at = wall_time


def mark_open(incident: Closable) -> None:
    incident.open, incident.closed_at, incident.close_reason, incident.closed_because = True, 0, "", ""


def was_closed_as(incident: Closable, reason: CloseReason) -> bool:
    if incident.close_reason:
        return incident.close_reason == reason.value
    return _OF_THE_FIRST_RELEASE.get(incident.closed_because) is reason
