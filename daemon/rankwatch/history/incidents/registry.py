"""The incidents that a sidecar keeps, within its retention limits."""

from __future__ import annotations

import itertools
import json
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Protocol

from rankwatch.history.attempts import Attempts
from rankwatch.history.carryovers import Carryovers
from rankwatch.history.documents import to_document
from rankwatch.history.owners import ADMINISTRATOR, Caller, is_named, of_the_commonest_owner
from rankwatch.history.sinks import IncidentRecord
from rankwatch.present.names import hosts_of
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Incident, ListIncidentsRequest

MAX_INCIDENTS = 1_000
MAX_BYTES = 64 * 1024 * 1024
MAX_AGE_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


class Sinks(Protocol):
    @property
    def problem(self) -> str: ...

    def submit(self, incident_id: str, entry: IncidentRecord | None) -> None: ...


class IncidentRegistry:
    def __init__(
        self,
        stored: Iterable[Incident],
        sinks: Sinks,
        attempts: Attempts | None = None,
        carryovers: Carryovers | None = None,
    ) -> None:
        self.opened: Counter[str] = Counter()  # by kind, since the sidecar started
        self.sinks = sinks
        self.attempts = attempts or Attempts()
        self.carryovers = carryovers or Carryovers()
        self.on_change: Callable[[Incident], None] = lambda _: None  # also of those that are not saved
        self._entries = {incident.id: _entry(incident) for incident in stored}

    def new_id(self) -> str:
        while (incident_id := secrets.token_hex(4)) in self._entries:
            pass
        return incident_id

    def get(self, incident_id: str, caller: Caller) -> IncidentRecord | None:
        entry = self._entries.get(incident_id)
        return entry if entry and caller.may_read(entry.incident) else None

    def select(self, request: ListIncidentsRequest, caller: Caller) -> list[IncidentRecord]:
        """Newest first."""
        readable = (entry for entry in reversed(self._entries.values()) if caller.may_read(entry.incident))
        chosen = [entry for entry in readable if matches(entry.incident, request)]
        return chosen[: request.limit or None]

    def incidents(self, caller: Caller = ADMINISTRATOR) -> list[Incident]:
        """Newest first."""
        return [entry.incident for entry in self.select(ListIncidentsRequest(), caller)]

    def owner_of(self, run: str) -> Owner | None:
        """As far as it is on record."""
        records: Iterable[Attempt | Incident] = itertools.chain(self.attempts, self.incidents())
        return next((each.owner for each in records if each.run == run), None)

    def open_incidents(self) -> list[Incident]:
        return [entry.incident for entry in self._entries.values() if entry.incident.open]

    def put(self, incident: Incident, save: bool = True) -> None:
        before, copy = self._entries.get(incident.id), deepcopy(incident)
        entry = self._entries[incident.id] = _entry(copy)
        if save:
            self.sinks.submit(incident.id, entry)
        self.on_change(copy)
        if not incident.mirrored and (before is None or before.incident.kind != incident.kind):
            self.opened[incident.kind] += 1
        if before is None or _verdict(before.incident) != _verdict(incident):
            log.warning(
                "incident %s in %s: %s: %s", incident.id, incident.job, incident.kind, incident.summary
            )
        if before is None:
            self._make_room()

    def expire(self, wall_time: float) -> None:
        """Drop closed incidents. Open ones are bounded by the limit on running jobs."""
        for incident in self._closed():
            if wall_time - incident.closed_at > MAX_AGE_SECONDS:
                self._delete(incident)
        self._make_room()

    def _make_room(self) -> None:
        size = sum(len(entry.document) for entry in self._entries.values())
        while (len(self._entries) > MAX_INCIDENTS or size > MAX_BYTES) and (closed := self._closed()):
            size -= len(self._delete(_least_missed(closed)).document)

    def _closed(self) -> list[Incident]:
        return [entry.incident for entry in self._entries.values() if not entry.incident.open]

    def _delete(self, incident: Incident) -> IncidentRecord:
        self.sinks.submit(incident.id, None)
        return self._entries.pop(incident.id)


def _least_missed(oldest_first: list[Incident]) -> Incident:
    """Of the owner who has the most: a warning first, of the job with most. The newest tenth stays."""
    own = of_the_commonest_owner(oldest_first)
    older = own[: len(own) - len(own) // 10]
    candidates = [incident for incident in older if incident.severity != "critical"] or older
    by_job = Counter(incident.job for incident in candidates)
    return max(candidates, key=lambda incident: by_job[incident.job])


def matches(incident: Incident, request: ListIncidentsRequest) -> bool:
    return (
        is_named(incident.job, incident.owner, request.job)
        and request.launch in ("", incident.launch)
        and (incident.open or not request.open_only)
        and (not request.host or request.host in hosts_of(incident))
        and (incident.open or max(incident.opened_at, incident.closed_at) >= request.since)
    )


def _entry(incident: Incident) -> IncidentRecord:
    return IncidentRecord(incident, json.dumps(to_document(incident), separators=(",", ":")))


def _verdict(incident: Incident) -> tuple[str, list[int]]:
    return incident.kind, list(incident.culprits)
