"""Gathers the incidents and reports of many jobs: from folders, the sidecar, or its state folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.cli.commands.authors import sole_author
from rankwatch.cli.commands.output import Problem
from rankwatch.cli.commands.stored import require_stores
from rankwatch.cli.log import say
from rankwatch.client import Client, SidecarUnavailable
from rankwatch.history.incidents.registry import matches
from rankwatch.history.job_report import summaries
from rankwatch.history.report_format import JOBS_FOLDER, ReportError, read_job_report, read_report
from rankwatch.history.sinks.store import FILE_NAME, Store, StoreError
from rankwatch.present.text import count
from rankwatch.proto.v1.query_pb2 import Incident, JobReport, ListIncidentsRequest

MAX_DEPTH = 3
MAX_FILES = 100_000
MAX_PROBLEMS_SHOWN = 3


@dataclass
class History:
    since: float
    incidents: list[Incident] = field(default_factory=list)
    reports: list[JobReport] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    is_all_own: bool = False  # the sidecar has shown only the caller's jobs

    def add_store(self, store: Store) -> None:
        incidents, damaged = store.load()
        self._add_incidents(incidents)
        self.reports += summaries(store.load_attempts(), self.since)
        if damaged:
            self.problems.append(f"{count(damaged, 'incident')} in {store.path} cannot be read")

    def add_file(self, path: Path) -> None:
        known_incidents, known_reports = len(self.incidents), len(self.reports)
        author = sole_author(path)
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
            del report.operations[:], report.step_times[:], report.incidents[:]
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


def find_history(folders: Sequence[Path], socket: Path, state_dir: Path, since: float) -> History:
    history = _of_folders(folders, since) if folders else _of_this_host(socket, state_dir, since)
    for problem in history.problems[:MAX_PROBLEMS_SHOWN]:
        say(f"warning: {problem}")
    if rest := len(history.problems[MAX_PROBLEMS_SHOWN:]):
        say(f"warning: {count(rest, 'more file')} cannot be read")
    return history


def _of_this_host(socket: Path, state_dir: Path, since: float) -> History:
    history = History(since)
    try:
        with Client(socket) as client:
            history.incidents = client.incidents(since=since)
            history.is_all_own = client.sidecar().own_jobs_only
            with contextlib.suppress(SidecarUnavailable):  # a sidecar of an earlier release has none
                history.reports = client.reports(since=since)
    except SidecarUnavailable as error:
        for store in require_stores(state_dir, error):
            history.add_store(store)
    return history


def _of_folders(folders: Sequence[Path], since: float) -> History:
    history, unreadable, files = History(since), 0, 0
    for folder in folders:
        if not os.path.exists(folder):
            raise Problem(f"there is no folder {folder}")
        for path in _files(folder, MAX_DEPTH, history.problems):
            if (files := files + 1) > MAX_FILES:
                raise Problem(f"there are more than {MAX_FILES:,} files to read; name fewer folders")
            try:
                history.add_file(path)
            except (OSError, ReportError, StoreError) as error:
                history.problems.append(str(error))
                unreadable += 1
    if history.problems and unreadable == files:
        raise Problem(history.problems[0])
    return history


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
