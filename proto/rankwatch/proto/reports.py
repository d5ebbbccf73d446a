"""Report files: one incident each, readable long after its sidecar is gone."""

from __future__ import annotations

import json
import os
import re
import secrets
from pathlib import Path

from rankwatch.proto.documents import incident_from_document, to_document
from rankwatch.proto.v1.query_pb2 import Incident

FORMAT = "rankwatch-incident"
FORMAT_VERSION = 1
MAX_REPORT_BYTES = 32 * 1024 * 1024


class ReportError(Exception):
    """A file is no report that this release can read."""


def write_report(folder: Path, incident: Incident) -> Path:
    """Write or replace the incident's file. A reader sees the old file or the new, never a part."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{incident.job[:64]}-{incident.id}").lstrip(".-")
    path = folder / f"{name}.json"
    document = {"format": FORMAT, "version": FORMAT_VERSION, "incident": to_document(incident)}
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{name}.{secrets.token_hex(4)}.partial"
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def read_report(path: Path) -> Incident:
    """Read a report file, or what `rankwatch explain --json` printed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_REPORT_BYTES:
        raise ReportError(f"{path} is larger than the {MAX_REPORT_BYTES >> 20} MiB that a report may be")
    try:
        document = json.loads(data)
        if isinstance(document, dict) and document.get("format") == FORMAT:
            if not isinstance(document.get("version"), int):
                raise ValueError("its version is not a whole number")
            if document["version"] != FORMAT_VERSION:
                raise ReportError(
                    f"{path} has format version {document.get('version')!r}, and this release reads"
                    f" version {FORMAT_VERSION}; upgrade rankwatch"
                )
            document = document.get("incident")
        return incident_from_document(document)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not a rankwatch report: {error}") from error
