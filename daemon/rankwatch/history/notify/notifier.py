"""Decides when an incident is worth a notice. It does no I/O, and callers bring the time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankwatch.history.notify.notice import Event, Notice
from rankwatch.proto.v1.query_pb2 import Incident

MAX_REMEMBERED = 2_000
# After this many, only a turn to critical and the close are sent.
MAX_NOTICES = 8
# A notice waits this long for the stacks, which say what the culprit is doing.
STACKS_SECONDS = 2.0

Unsent = dict[str, tuple[Event, int]]  # by incident: its first notice that has not arrived, with its number


@dataclass
class _Followed:
    incident: Incident
    known_since: float
    told: Incident | None = None
    notices: int = 0


class Notifier:
    def __init__(self, send: Callable[[Notice], None]) -> None:
        self._send = send
        self._open: dict[str, _Followed] = {}
        self._closed: dict[str, tuple[int, float]] = {}  # the number of notices, and `closed_at`
        self._forgotten_until = -math.inf

    def resume(self, oldest_first: Iterable[Incident], now: float, unsent: Unsent | None = None) -> None:
        """An earlier sidecar has told of these, but for what it left unsent."""
        for incident in oldest_first:
            if unsent and incident.id in unsent:
                event, number = unsent[incident.id]
                known = {"opened": None, "sharpened": Incident(), "closed": incident}[event]
                self._open[incident.id] = _Followed(incident, now, known, number - 1)
            elif not incident.open:
                self._closed[incident.id] = 0, incident.closed_at
            else:
                self._open[incident.id] = _Followed(incident, now, incident)

    def unsent(self, queued: Iterable[Notice]) -> Unsent:
        first: Unsent = {
            key: ("opened", each.notices + 1) for key, each in self._open.items() if not each.told
        }
        earliest_last = sorted(queued, key=lambda notice: -notice.number)
        return first | {notice.incident.id: (notice.event, notice.number) for notice in earliest_last}

    def take(self, incident: Incident, now: float) -> None:
        """The same state may come any number of times. The incident must not be changed afterwards."""
        followed = self._open.get(incident.id)
        if followed is None:
            if not incident.open and (
                incident.id in self._closed or incident.closed_at <= self._forgotten_until
            ):
                return
            # A slow relay can bring a closed incident back.
            notices, _ = self._closed.pop(incident.id, (0, 0))
            followed = self._open[incident.id] = _Followed(incident, now, notices=notices)
        followed.incident = incident
        self._look_at(followed, now)

    def advance(self, now: float) -> None:
        for followed in list(self._open.values()):
            self._look_at(followed, now)

    def flush(self) -> None:
        """Before a stop, after which no sidecar may run for long. None waits for its stacks."""
        for followed in list(self._open.values()):
            followed.known_since = -math.inf
            self._look_at(followed, 0.0)

    def _look_at(self, followed: _Followed, now: float) -> None:
        incident, told = followed.incident, followed.told
        if told is None:
            is_early = incident.open and incident.gathering and now - followed.known_since < STACKS_SECONDS
            if not is_early:
                self._tell("opened", followed)
        elif _verdict(incident) != _verdict(told):
            turned_critical = incident.severity == "critical" != told.severity
            if followed.notices < MAX_NOTICES or turned_critical:
                self._tell("sharpened", followed)
        if not incident.open:
            self._close(followed)

    def _close(self, followed: _Followed) -> None:
        incident = followed.incident
        if followed.told:
            self._tell("closed", followed)
        del self._open[incident.id]
        self._closed[incident.id] = followed.notices, incident.closed_at
        if len(self._closed) > MAX_REMEMBERED:
            _, self._forgotten_until = self._closed.pop(next(iter(self._closed)))

    def _tell(self, event: Event, followed: _Followed) -> None:
        followed.told = followed.incident
        followed.notices += 1
        self._send(Notice(event, followed.incident, followed.notices))


def _verdict(incident: Incident) -> object:
    ranks = list(incident.culprits), list(incident.suspects)
    return incident.kind, incident.severity, ranks, incident.points_at == "hardware"
