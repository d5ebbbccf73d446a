"""One JSON file for each incident, in the folder that --report-dir names."""

from __future__ import annotations

from pathlib import Path

from rankwatch.history.report_format import write_report
from rankwatch.history.sinks import NO_SPACE, Changes, Folders, SinkError


def open_sink(folders: Folders) -> ReportFiles | None:
    if folders.report_dir is None:
        return None
    try:
        folders.report_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise SinkError(f"cannot use the report folder {folders.report_dir}: {error.strerror}") from error
    return ReportFiles(folders.report_dir)


class ReportFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, changes: Changes) -> None:
        try:
            for entry in filter(None, changes.values()):  # report files are never deleted
                write_report(self._folder, entry.incident, for_owner_only=True)
        except OSError as error:
            raise SinkError(f"cannot write a report in {self._folder}: {error.strerror}") from error
