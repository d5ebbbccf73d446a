"""Feeds each sink on a thread of its own, so that a slow or failing one holds up no check and no other."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from rankwatch.history.sinks import IncidentRecord, Sink, SinkError
from rankwatch.history.unsaved import UnsavedFile

# Changes that wait for a failing sink. Past this the oldest is dropped, deletions first.
MAX_UNWRITTEN = 4_096

_RETRY_SECONDS = 2.0
_CLOSE_SECONDS = 10.0

_Record = TypeVar("_Record")
# Two writers share the store, and a problem that both meet is logged once.
_WRITERS: weakref.WeakSet[Writer[Any]] = weakref.WeakSet()
_LOGGING = threading.Lock()
log = logging.getLogger(__name__)


class SinkWriters:
    def __init__(self, sinks: Iterable[Sink], unsaved: UnsavedFile) -> None:
        self._unsaved = unsaved
        self._writers = [Writer(sink.write, type(sink).__name__) for sink in sinks]
        self._noter = Writer[None](self._note_unsaved, "Unsaved incidents")
        for writer in self._writers:
            writer.on_written = self._note_soon

    @property
    def problem(self) -> str:
        return next((writer.problem for writer in self._writers if writer.problem), "")

    def submit(self, incident_id: str, entry: IncidentRecord | None) -> None:
        for writer in self._writers:
            writer.submit(incident_id, entry)
        self._note_soon()

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        self._noter.close()

    def _note_soon(self) -> None:
        self._noter.submit("", None)

    def _note_unsaved(self, changes: Mapping[str, None]) -> None:
        if changes:  # until the first, an earlier sidecar's note is still needed
            pending = {key: each for writer in self._writers for key, each in writer.pending().items()}
            self._unsaved.write(list(filter(None, pending.values())))


class Writer(Generic[_Record]):
    def __init__(self, write: Callable[[Mapping[str, _Record | None]], None], name: str) -> None:
        self.problem = ""
        self._write_changes, self._name = write, name
        self.on_written: Callable[[], None] = lambda: None
        self._unwritten: dict[str, _Record | None] = {}
        self._writing: dict[str, _Record | None] = {}
        self._changed = threading.Condition()
        self._closing = False
        with _LOGGING:
            _WRITERS.add(self)
        self._write({})  # so that a problem shows before the first incident
        self._thread = threading.Thread(target=self._run, name="rankwatch-sink", daemon=True)
        self._thread.start()

    def submit(self, key: str, entry: _Record | None) -> None:
        with self._changed:
            self._unwritten.pop(key, None)
            self._unwritten[key] = entry
            while len(self._unwritten) > MAX_UNWRITTEN:
                deletions = (key for key, each in self._unwritten.items() if each is None)
                del self._unwritten[next(itertools.chain(deletions, self._unwritten))]
            self._changed.notify()

    def pending(self) -> dict[str, _Record | None]:
        with self._changed:
            return self._writing | self._unwritten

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
                self._writing, self._unwritten, closing = self._unwritten, {}, self._closing
            is_written = not (self._writing or self.problem) or self._write(self._writing)
            with self._changed:
                if not is_written:
                    self._unwritten = self.pending()
                self._writing = {}
            if is_written:
                self.on_written()

    def _write(self, changes: Mapping[str, _Record | None]) -> bool:
        problem = ""
        try:
            self._write_changes(changes)
        except SinkError as error:
            problem = str(error)
        except Exception as error:  # a sink's bug must not end its thread unseen
            problem = f"{self._name} failed: {error!r}"
        with _LOGGING:
            told_of, self.problem, before = {each.problem for each in _WRITERS}, problem, self.problem
            if problem and not before and problem not in told_of:
                log.error("%s; incidents and reports stay in memory until they can be saved", problem)
            elif before and not problem and all(each.problem != before for each in _WRITERS):
                log.info("incidents are being saved again")
        return not problem
