"""Feeds each sink on a thread of its own, so that a slow or failing one holds up no check and no other."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Iterable

from rankwatch.daemon.incidents.sinks import Changes, IncidentRecord, Sink, SinkError

# Changes that wait for a failing sink. Past this the oldest is dropped, deletions first.
MAX_UNWRITTEN = 4_096

_RETRY_SECONDS = 2.0
_CLOSE_SECONDS = 10.0

log = logging.getLogger(__name__)


class SinkWriters:
    def __init__(self, sinks: Iterable[Sink]) -> None:
        self._writers = list(map(_Writer, sinks))

    @property
    def problem(self) -> str:
        return next((writer.problem for writer in self._writers if writer.problem), "")

    def submit(self, incident_id: str, entry: IncidentRecord | None) -> None:
        for writer in self._writers:
            writer.submit(incident_id, entry)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()


class _Writer:
    def __init__(self, sink: Sink) -> None:
        self.problem = ""
        self._sink = sink
        self._unwritten: dict[str, IncidentRecord | None] = {}
        self._changed = threading.Condition()
        self._closing = False
        self._write({})  # so that a problem shows before the first incident
        self._thread = threading.Thread(target=self._run, name="rankwatch-sink", daemon=True)
        self._thread.start()

    def submit(self, incident_id: str, entry: IncidentRecord | None) -> None:
        with self._changed:
            self._unwritten.pop(incident_id, None)
            self._unwritten[incident_id] = entry
            while len(self._unwritten) > MAX_UNWRITTEN:
                deletions = (key for key, each in self._unwritten.items() if each is None)
                del self._unwritten[next(itertools.chain(deletions, self._unwritten))]
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                if self.problem:
                    self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS)
                self._changed.wait_for(lambda: self._unwritten or self._closing or self.problem)
                changes, self._unwritten, closing = self._unwritten, {}, self._closing
            if (changes or self.problem) and not self._write(changes):
                with self._changed:
                    self._unwritten = changes | self._unwritten

    def _write(self, changes: Changes) -> bool:
        problem = ""
        try:
            self._sink.write(changes)
        except SinkError as error:
            problem = str(error)
        except Exception as error:  # a sink's bug must not end its thread unseen
            problem = f"{type(self._sink).__name__} failed: {error!r}"
        if problem and not self.problem:
            log.error("%s; incidents stay in memory until they can be saved", problem)
        elif self.problem and not problem:
            log.info("incidents are being saved again")
        self.problem = problem
        return not problem
