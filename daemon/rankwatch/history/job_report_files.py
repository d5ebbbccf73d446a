"""Writes a job's report into the folder that --report-dir names, whenever one of its attempts ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.job_report import find_report
from rankwatch.history.report_format import write_job_report
from rankwatch.history.sink_writer import Writer
from rankwatch.history.sinks import SinkError
from rankwatch.proto.v1.query_pb2 import GetReportRequest, JobReport


@contextlib.contextmanager
def writing_job_reports(folder: Path, registry: IncidentRegistry) -> Iterator[None]:
    def write(reports: Mapping[str, JobReport | None]) -> None:
        try:
            for report in filter(None, reports.values()):
                write_job_report(folder, report, for_owner_only=True)
        except OSError as error:
            raise SinkError(f"cannot write a report in {folder}: {error.strerror}") from error

    def submit(run: str) -> None:
        if report := find_report(
            GetReportRequest(job=run, with_operations=True), registry.attempts, registry.incidents()
        ):
            writer.submit(report.id, report)

    with contextlib.closing(Writer(write, "ReportFiles")) as writer:
        registry.attempts.on_ended = submit
        yield
