"""Finds incidents and reports: in files, at the sidecar, or in the state folder when no sidecar runs."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from rankwatch.cli.connection import connect
from rankwatch.cli.log import say
from rankwatch.client import NoSuchIncident, NoSuchJob, SidecarUnavailable
from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.history import job_report
from rankwatch.history.archive import Archive
from rankwatch.history.attempts import as_of
from rankwatch.history.incidents.registry import matches
from rankwatch.history.report_format import JOBS_FOLDER, read_job_report, read_report
from rankwatch.history.sinks.store import Store, side_stores
from rankwatch.present.text import count
from rankwatch.proto.v1.query_pb2 import GetReportRequest, Incident, JobReport, ListIncidentsRequest

MAX_PROBLEMS_SHOWN = 3


def list_incidents(
    socket: Path,
    state_dir: Path,
    limit: int,
    job: str = "",
    open_only: bool = False,
    host: str = "",
    since: float = 0.0,
) -> list[Incident]:
    try:
        with connect(socket) as client:
            return client.incidents(job=job, open_only=open_only, limit=limit, host=host, since=since)
    except SidecarUnavailable as error:
        request = ListIncidentsRequest(job=job, open_only=open_only, host=host, since=since)
        return [each for each in _last_saved(state_dir, error)[::-1] if matches(each, request)][
            : limit or None
        ]


def find_incident(name: str, socket: Path, state_dir: Path) -> Incident:
    """By the path of a report file, by id, or the newest for an empty name."""
    if os.path.exists(name) or os.sep in name or name.endswith(".json"):
        return read_report(Path(name))
    if not name:
        if newest := list_incidents(socket, state_dir, limit=1):
            return newest[0]
        raise NoSuchIncident("there are no incidents")
    name = printable(name, MAX_NAME_CHARS)
    try:
        with connect(socket) as client:
            return client.incident(name)
    except SidecarUnavailable as error:
        if found := next((each for each in _last_saved(state_dir, error) if each.id == name), None):
            return found
    raise NoSuchIncident(f"there is no incident {name!r} in {state_dir}")


def find_report(name: str, socket: Path, state_dir: Path, with_operations: bool) -> JobReport:
    """A job is often named after a folder or a script, so a bare name is a path only if it holds a report."""
    path = Path(name)
    if name and os.path.isdir(path) and (files := [*path.glob(f"{JOBS_FOLDER}/*.json")]):
        return max(map(read_job_report, files), key=lambda report: report.until)
    if os.path.isdir(path) and os.sep in name:
        raise NoSuchJob(f"there is no job's report in {path / JOBS_FOLDER}")
    if name.endswith(".json") or (os.sep in name and os.path.exists(path)):
        return read_job_report(path)
    name = printable(name, MAX_NAME_CHARS)
    try:
        with connect(socket) as client:
            return client.report(name, with_operations=with_operations)
    except SidecarUnavailable as error:
        stores, why = _stores(state_dir), error
    attempts = {each.run: as_of(each, time.time()) for store in stores for each in store.load_attempts()}
    request = GetReportRequest(job=name, with_operations=with_operations)
    if report := job_report.find_report(request, list(attempts.values()), _incidents(stores)):
        return report
    raise NoSuchJob(f"{why}, and {job_report.no_such_job(name)} in {state_dir}")


def find_archive(folders: Sequence[Path], socket: Path, state_dir: Path, since: float) -> Archive:
    """That of the folders, or without any, that of this host."""
    archive = Archive(since)
    try:
        if folders:
            archive.add_folders(folders)
        else:
            with connect(socket) as client:
                own_jobs_only = client.sidecar().own_jobs_only
                return Archive(
                    since, client.incidents(since=since), client.reports(since=since), own_jobs_only
                )
    except SidecarUnavailable as error:
        for store in _required_stores(state_dir, error):
            archive.add_store(store)
    for problem in archive.problems[:MAX_PROBLEMS_SHOWN]:
        say(f"warning: {problem}")
    if rest := len(archive.problems[MAX_PROBLEMS_SHOWN:]):
        say(f"warning: {count(rest, 'more file')} cannot be read")
    return archive


def _stores(state_dir: Path) -> list[Store]:
    return [store for store in (Store(state_dir), *side_stores(state_dir)) if store.exists()]


def _required_stores(state_dir: Path, why: SidecarUnavailable) -> list[Store]:
    if not (stores := _stores(state_dir)):
        raise SidecarUnavailable(f"{why}, and no incidents are stored in {state_dir}")
    return stores


def _incidents(stores: list[Store]) -> list[Incident]:
    """Oldest first."""
    found: dict[str, Incident] = {}
    for store in stores:
        incidents, damaged = store.load()
        found |= {each.id: each for each in incidents}
        if damaged:
            say(f"warning: {count(damaged, 'incident')} in {store.path} cannot be read")
    return sorted(found.values(), key=lambda each: each.opened_at)


def _last_saved(state_dir: Path, why: SidecarUnavailable) -> list[Incident]:
    incidents = _incidents(_required_stores(state_dir, why))
    if any(incident.open for incident in incidents):
        say(f"warning: {why}, so open incidents are shown as they were last saved")
    return incidents
