"""Finds a job's report: in a file, at the sidecar, or in the state folder when no sidecar runs."""

from __future__ import annotations

import os
import time
from pathlib import Path

from rankwatch.cli.commands.stored import stored_attempts, stored_incidents, stores_in
from rankwatch.client import Client, NoSuchJob, SidecarUnavailable
from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.history import job_report
from rankwatch.history.attempts import as_of
from rankwatch.history.report_format import JOBS_FOLDER, read_job_report
from rankwatch.proto.v1.query_pb2 import GetReportRequest, JobReport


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
        with Client(socket) as client:
            return client.report(name, with_operations=with_operations)
    except SidecarUnavailable as error:
        stores, why = stores_in(state_dir), error
    attempts = [as_of(each, time.time()) for each in stored_attempts(stores)]
    request = GetReportRequest(job=name, with_operations=with_operations)
    if report := job_report.find_report(request, attempts, stored_incidents(stores)):
        return report
    raise NoSuchJob(f"{why}, and {job_report.no_such_job(name)} in {state_dir}")
