"""The job's report at the end of `rankwatch run`: three lines in its log, and a file."""

from __future__ import annotations

import shlex
from pathlib import Path

from rankwatch.cli.log import say
from rankwatch.client import Client, NoSuchJob, SidecarUnavailable
from rankwatch.history.report_format import write_job_report
from rankwatch.present.views.report import closing_lines
from rankwatch.proto.v1.query_pb2 import JobReport


def final_report(client: Client, launch_id: str) -> JobReport | None:
    """None if the sidecar has gone by now, or has no record of the job."""
    try:
        return client.report(launch=launch_id, with_operations=True)
    except (NoSuchJob, SidecarUnavailable):
        return None


def tell_of(report: JobReport, report_dir: Path | None) -> None:
    where = report.id
    if report_dir:
        try:
            where = shlex.quote(str(write_job_report(report_dir, report)))
        except OSError as error:
            say(f"warning: cannot write the job's report in {report_dir}: {error.strerror}")
    for line in closing_lines(report, where):
        say(line)
