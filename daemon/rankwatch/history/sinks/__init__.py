"""Where incidents go. Each module here is one sink, and has `open_sink(settings) -> Sink | None`."""

from __future__ import annotations

import errno
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from rankwatch.daemon.settings import Settings
from rankwatch.proto.v1.query_pb2 import Incident

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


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


def open_sinks(settings: Settings) -> list[Sink]:
    """Those that the settings switch on. Raises StartupError."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [sink for module in modules if (sink := module.open_sink(settings))]
