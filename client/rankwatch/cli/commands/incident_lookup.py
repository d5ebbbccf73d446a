"""Finds incidents: in a report file, at the sidecar, or in the state folder when no sidecar runs."""

from __future__ import annotations

import os
from pathlib import Path

from rankwatch.cli.commands.stored import require_stores, stored_incidents
from rankwatch.cli.log import say
from rankwatch.client import Client, NoSuchIncident, SidecarUnavailable
from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.history.incidents.registry import matches
from rankwatch.history.report_format import read_report
from rankwatch.proto.v1.query_pb2 import Incident, ListIncidentsRequest


def list_incidents(
    socket: Path, state_dir: Path, job: str, open_only: bool, limit: int, host: str = "", since: float = 0.0
) -> list[Incident]:
    try:
        with Client(socket) as client:
            # A sidecar of an earlier release ignores the last two, so they are applied again below.
            most = 0 if host or since else limit
            found = client.incidents(job=job, open_only=open_only, limit=most, host=host, since=since)
    except SidecarUnavailable as error:
        found = _stored(state_dir, error)[::-1]
    request = ListIncidentsRequest(job=job, open_only=open_only, host=host, since=since)
    return [each for each in found if matches(each, request)][: limit or None]


def find_incident(name: str, socket: Path, state_dir: Path) -> Incident:
    """By the path of a report file, by id, or the newest for an empty name."""
    if os.path.exists(name) or os.sep in name or name.endswith(".json"):
        return read_report(Path(name))
    if not name:
        if newest := list_incidents(socket, state_dir, "", False, 1):
            return newest[0]
        raise NoSuchIncident("there are no incidents")
    name = printable(name, MAX_NAME_CHARS)
    try:
        with Client(socket) as client:
            return client.incident(name)
    except SidecarUnavailable as error:
        if found := next((each for each in _stored(state_dir, error) if each.id == name), None):
            return found
    raise NoSuchIncident(f"there is no incident {name!r} in {state_dir}")


def _stored(state_dir: Path, why: SidecarUnavailable) -> list[Incident]:
    incidents = stored_incidents(require_stores(state_dir, why))
    if any(incident.open for incident in incidents):
        say(f"warning: {why}, so open incidents are shown as they were last saved")
    return incidents
