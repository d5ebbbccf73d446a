"""Notes the incidents that wait for a sink, so that a kill loses none that users have already seen.

A sink flushes to the disk, which can take seconds beside a job that writes a checkpoint. This file is never
flushed, since it has to outlive only the process.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from rankwatch.history.documents import incident_from_document
from rankwatch.history.sinks import IncidentRecord

FILE_NAME = "unsaved-incidents.jsonl"
MAX_UNSAVED = 64


class UnsavedFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE_NAME

    def read(self) -> list[IncidentRecord]:
        """Less what a power cut has damaged."""
        records = []
        with contextlib.suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):
                    records.append(IncidentRecord(incident_from_document(json.loads(line)), line.decode()))
        return records

    def write(self, records: Sequence[IncidentRecord]) -> None:
        partial = self._path.with_suffix(".partial")
        with contextlib.suppress(OSError):  # the store says what is wrong with the disk
            if not records:
                self._path.unlink()
                return
            partial.unlink(missing_ok=True)
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.writelines(f"{each.document}\n" for each in records[-MAX_UNSAVED:])
            partial.replace(self._path)
