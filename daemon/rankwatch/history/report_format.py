"""Report files: one incident or one job each, readable long after the sidecar is gone."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from rankwatch.history.documents import from_document, incident_from_document, to_document
from rankwatch.proto.v1.attempt_pb2 import HostOperations
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

FORMAT = "rankwatch-incident"
JOB_FORMAT = "rankwatch-job"
JOBS_FOLDER = "jobs"
FORMAT_VERSION = 1
MAX_REPORT_BYTES = 32 * 1024 * 1024

_Report = TypeVar("_Report")


class ReportError(Exception):
    """A file is no report that this release can read."""


def write_report(folder: Path, incident: Incident, for_owner_only: bool = False) -> Path:
    """`for_owner_only` is for a writer that has all users' jobs. Otherwise the umask says who may read."""
    document = {"format": FORMAT, "version": FORMAT_VERSION, "incident": to_document(incident)}
    return write_document(
        _path(folder, incident.job, incident.id), document, incident.owner if for_owner_only else None
    )


def write_job_report(folder: Path, report: JobReport, for_owner_only: bool = False) -> Path:
    """In a subfolder, since programs take each file of the folder itself for an incident.

    The hosts of a job may share the folder, and only the lead has the operations of them all.
    """
    path = _path(folder / JOBS_FOLDER, report.job, report.id[:8])
    with contextlib.suppress(ReportError):
        if report.attempts[-1].mirrored and (known := read_job_report(path)).until >= report.until:
            report = known if len(known.operations) >= len(report.operations) else report
    document = {"format": JOB_FORMAT, "version": FORMAT_VERSION, "report": to_document(report)}
    return write_document(path, document, report.owner if for_owner_only else None)


def read_report(path: Path) -> Incident:
    """Read an incident's file, or what `rankwatch explain --json` printed."""
    return _read(path, FORMAT, "incident", incident_from_document)


def read_job_report(path: Path) -> JobReport:
    """Read a job's file, or what `rankwatch report --json` printed."""
    return _read(path, JOB_FORMAT, "report", _job_report)


def _job_report(document: object) -> JobReport:
    if not isinstance(document, dict) or not document.get("id") or not document.get("attempts"):
        raise ValueError("a job's report needs an id and attempts")
    report = from_document(document, JobReport())
    if not is_sound(report):
        raise ValueError("it has a number that is not finite, or columns that do not fit")
    return report


def is_sound(message: Message) -> bool:
    """Its numbers can be shown, and any operations can be read."""
    if isinstance(message, HostOperations):
        columns = message.ranks, message.kind_indexes, message.sequences, message.steps, message.seconds
        if any(len(each) != len(message.started_at) for each in columns) or any(
            index >= len(message.kinds) for index in message.kind_indexes
        ):
            return False
    for field, value in message.ListFields():
        values: Any = [value] if isinstance(value, Message | str | int | float) else value
        if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT) and not all(abs(v) < 1e12 for v in values):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(is_sound, values)):
            return False
    return True


def _path(folder: Path, job: str, key: str) -> Path:
    return folder / (re.sub(r"[^A-Za-z0-9_.-]", "_", f"{job[:64]}-{key}").lstrip(".-") + ".json")


def write_document(path: Path, document: object, reader: Owner | None) -> Path:
    """A reader sees the old file or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}.partial")
    try:
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if reader is None else 0o600)
        with open(fd, "w", encoding="utf-8") as file:
            if reader is not None and reader.user:
                with contextlib.suppress(OSError):  # only root may, and the file is private anyway
                    os.fchown(fd, reader.uid, -1)
            file.write(json.dumps(document, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _read(path: Path, wanted: str, key: str, parse: Callable[[object], _Report]) -> _Report:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_REPORT_BYTES:
        raise ReportError(f"{path} is larger than the {MAX_REPORT_BYTES >> 20} MiB that a report may be")
    try:
        document = json.loads(data)
        found = document.get("format") if isinstance(document, dict) else None
        if found != wanted and found in (FORMAT, JOB_FORMAT):
            what, command = ("an incident", "explain") if found == FORMAT else ("a job's report", "report")
            raise ReportError(f"{path} is {what}, which `rankwatch {command}` reads")
        if found == wanted:
            if not isinstance(document.get("version"), int):
                raise ValueError("its version is not a whole number")
            if document["version"] != FORMAT_VERSION:
                raise ReportError(
                    f"{path} has format version {document.get('version')!r}, and this release reads"
                    f" version {FORMAT_VERSION}; upgrade rankwatch"
                )
            document = document.get(key)
        return parse(document)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not a rankwatch report: {error}") from error
