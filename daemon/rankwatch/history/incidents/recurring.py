"""Knows the waits that come again at one line and end by themselves, so that people hear of them once."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.model.activity import unusual_wait_seconds
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.proto.v1.query_pb2 import Incident

MAX_LINES = 256
MAX_LENGTHS = 16

_KINDS = ("absent", "stuck")
_STOPPED = ("stopped", "tracing-stop")


@dataclass
class RecurringWait:
    line: str
    times: int = 0
    seconds: float = 0.0
    lengths: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_LENGTHS))

    @property
    def limit_seconds(self) -> float:
        return unusual_wait_seconds(self.lengths)


class RecurringWaits:
    def __init__(self) -> None:
        self._waits: dict[object, RecurringWait] = {}

    def is_routine(self, incident: Incident, seconds_since_update: float = 0.0) -> bool:
        wait = self._waits.get(_key(incident))
        if wait is None or not _is_harmless_so_far(incident):
            return False
        return length_of(incident) + (seconds_since_update if incident.open else 0) <= wait.limit_seconds

    def count(self, closed: Incident) -> RecurringWait | None:
        """Once for each incident. None if it was no wait that ended by itself."""
        if not _is_harmless_so_far(closed):
            return None
        key = _key(closed)
        wait = self._waits.pop(key, RecurringWait(_line(closed)))
        self._waits[key] = wait
        wait.times += 1
        wait.seconds += length_of(closed)
        wait.lengths.append(length_of(closed))
        if len(self._waits) > MAX_LINES:
            del self._waits[next(iter(self._waits))]
        return wait


def length_of(incident: Incident) -> float:
    return max(incident.evidence.waited_seconds, incident.closed_at - incident.opened_at)


def _is_harmless_so_far(incident: Incident) -> bool:
    return (
        incident.kind in _KINDS
        and incident.severity != "critical"
        and incident.points_at != "hardware"
        and (incident.open or was_closed_as(incident, CloseReason.JOB_MOVED_ON))
        and all(rank.inspection.state not in _STOPPED for rank in incident.evidence.ranks)
        and bool(_line(incident))
    )


def _key(incident: Incident) -> object:
    return incident.run, incident.kind, _line(incident)


def _line(incident: Incident) -> str:
    """Where the others wait."""
    calls = (each.call for part in (incident.evidence.sides, incident.evidence.chain) for each in part)
    return next((call.call_site for call in calls if call.call_site), "")
