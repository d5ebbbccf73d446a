"""Where incidents go. Each module here is one sink, and has `open_sink(folders) -> Sink | None`."""

from __future__ import annotations

import errno
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rankwatch.proto.v1.query_pb2 import Incident

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Folders:
    state_dir: Path
    report_dir: Path | None = None


@dataclass(frozen=True)
class IncidentRecord:
    incident: Incident  # never changed, so other threads may read it
    document: str  # the same as JSON


# By incident id: its latest state, or None once it is deleted.
Changes = Mapping[str, IncidentRecord | None]


class SinkError(Exception):
    """The text is one line for the user."""


class Sink(Protocol):
    def write(self, changes: Changes) -> None:
        """On a thread of the sink's own. After a SinkError, the same changes come again with any new ones."""


def open_sinks(folders: Folders) -> list[Sink]:
    """Those that are switched on. Raises SinkError."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [sink for module in modules if (sink := module.open_sink(folders))]
