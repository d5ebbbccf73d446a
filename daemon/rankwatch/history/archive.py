"""Gathers the incidents and reports of many jobs from report folders and stores."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.history.incidents.registry import matches
from rankwatch.history.job_report import summaries
from rankwatch.history.owners import user_name
from rankwatch.history.report_format import JOBS_FOLDER, ReportError, read_job_report, read_report
from rankwatch.history.sinks.store import FILE_NAME, Store, StoreError
from rankwatch.present.text import count
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Incident, JobReport, ListIncidentsRequest

MAX_DEPTH = 3
MAX_FILES = 100_000

# Those of the systemd unit and of the image.
_SERVICE_USERS = "rankwatch", "19400"


@dataclass
class Archive:
    since: float
    incidents: list[Incident] = field(default_factory=list)
    reports: list[JobReport] = field(default_factory=list)
    is_all_own: bool = False  # a sidecar has shown only the caller's jobs
    problems: list[str] = field(default_factory=list)

    def add_folders(self, folders: Sequence[Path]) -> None:
        """Raises ReportError if nothing in them can be read."""
        unreadable = files = 0
        for folder in folders:
            if not os.path.exists(folder):
                raise ReportError(f"there is no folder {folder}")
            for path in _files(folder, MAX_DEPTH, self.problems):
                if (files := files + 1) > MAX_FILES:
                    raise ReportError(f"there are more than {MAX_FILES:,} files to read; name fewer folders")
                try:
                    self._add_file(path)
                except (OSError, ReportError, StoreError) as error:
                    self.problems.append(str(error))
                    unreadable += 1
        if self.problems and unreadable == files:
            raise ReportError(self.problems[0])

    def add_store(self, store: Store) -> None:
        incidents, damaged = store.load()
        self._add_incidents(incidents)
        self.reports += summaries(store.load_attempts(), self.since)
        if damaged:
            self.problems.append(f"{count(damaged, 'incident')} in {store.path} cannot be read")

    def _add_file(self, path: Path) -> None:
        known_incidents, known_reports = len(self.incidents), len(self.reports)
        author = _sole_author(path)
        self._add_contents(path)
        added: list[Incident | JobReport] = [*self.incidents[known_incidents:], *self.reports[known_reports:]]
        if author:
            for record in added:
                record.owner.CopyFrom(author)

    def _add_contents(self, path: Path) -> None:
        if path.name == FILE_NAME:
            self.add_store(Store(path.parent))
            return
        # People also keep what `report --json` printed beside incidents, and call a folder of them "jobs".
        in_jobs, problems = path.parent.name == JOBS_FOLDER, []
        for add in (self._add_report, self._add_incident)[:: 1 if in_jobs else -1]:
            try:
                add(path)
            except ReportError as error:
                problems.append(error)
            else:
                return
        raise problems[0]

    def _add_report(self, path: Path) -> None:
        if (report := read_job_report(path)).until >= self.since:
            del report.operations[:], report.step_times[:]
            for incident in report.incidents:  # these say which of its hangs it came back from
                incident.advice = ""
                del incident.waiting[:]
            self.reports.append(JobReport.FromString(report.SerializeToString()))  # which frees their memory

    def _add_incident(self, path: Path) -> None:
        self._add_incidents([read_report(path)])

    def _add_incidents(self, incidents: Sequence[Incident]) -> None:
        request = ListIncidentsRequest(since=self.since)
        # One that a dead sidecar left open would otherwise count for ever.
        self.incidents += (
            each
            for each in incidents
            if matches(each, request) and max(each.opened_at, each.updated_at, each.closed_at) >= self.since
        )


def _sole_author(path: Path) -> Owner | None:
    """The file's owner, as anybody can write any name into it. None for one who is believed about others."""
    uid = path.stat().st_uid
    is_believed = uid in (0, os.geteuid()) or user_name(uid) in _SERVICE_USERS
    return None if is_believed else Owner(uid=uid, user=user_name(uid))


def _files(path: Path, depth: int, problems: list[str]) -> Iterator[Path]:
    if os.path.isfile(path) and (path.name == FILE_NAME or path.suffix.lower() == ".json"):
        yield path
    elif os.path.isdir(path) and depth >= 0:
        try:
            entries = sorted(each for each in path.iterdir() if not each.name.startswith("."))
        except OSError as error:
            problems.append(f"cannot read {path}: {error.strerror}")
            return
        for entry in entries:
            yield from _files(entry, depth - 1, problems)
