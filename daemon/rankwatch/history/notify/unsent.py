"""Keeps which notices have not arrived, for the next sidecar: of any release, and after a reboot too."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from rankwatch.history.notify.notice import Event
from rankwatch.history.notify.notifier import Unsent
from rankwatch.history.report_format import write_document
from rankwatch.history.sink_writer import Writer
from rankwatch.proto.v1.owner_pb2 import Owner

FILE_NAME = "unsent-notices.json"


class UnsentFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE_NAME
        self.saved: Unsent = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # missing or damaged
            found = json.loads(self._path.read_bytes()).items()
            self.saved = {
                key: (event, int(number)) for key, (event, number) in found if event in get_args(Event)
            }
        self._writer = Writer(self._write, "Unsent notices")

    def save(self, unsent: Unsent) -> None:
        if unsent != self.saved:
            self.saved = unsent
            self._writer.submit(FILE_NAME, unsent)

    def close(self) -> None:
        self._writer.close()

    def _write(self, changes: Mapping[str, Unsent | None]) -> None:
        for unsent in changes.values():
            with contextlib.suppress(OSError):  # the store says what is wrong with the disk
                write_document(self._path, unsent, reader=Owner())
