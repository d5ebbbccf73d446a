"""Writes incidents to disk on a thread of its own, so that a slow or full disk holds up no check."""

from __future__ import annotations

import logging
import threading
from pathlib import Path

from rankwatch.daemon.incidents.sinks.store import Store, StoreError
from rankwatch.proto.reports import write_report
from rankwatch.proto.v1.query_pb2 import Incident

# Deletions that wait for a failing disk. Past this they are left to the next start.
MAX_UNSAVED = 4_096

_RETRY_SECONDS = 2.0
_CLOSE_SECONDS = 10.0

log = logging.getLogger(__name__)

Change = tuple[Incident, str] | None  # an incident and its document, or its deletion


class Saver:
    def __init__(self, store: Store, report_dir: Path | None, problem: str = "") -> None:
        """With a `problem`, the store is tried until it works."""
        self.problem = ""
        self._note(problem)
        self._store = store
        self._report_dir = report_dir
        self._unsaved: dict[str, Change] = {}
        self._news = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="rankwatch-save", daemon=True)
        self._thread.start()

    def submit(self, incident_id: str, change: Change) -> None:
        with self._news:
            self._unsaved.pop(incident_id, None)
            if change or len(self._unsaved) < MAX_UNSAVED:
                self._unsaved[incident_id] = change
            self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closing = True
            self._news.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._news:
                if self.problem:
                    self._news.wait_for(lambda: self._closing, _RETRY_SECONDS)
                self._news.wait_for(lambda: self._unsaved or self._closing or self.problem)
                changes, self._unsaved, closing = self._unsaved, {}, self._closing
            if (changes or self.problem) and not self._save(changes):
                with self._news:
                    self._unsaved = changes | self._unsaved

    def _save(self, changes: dict[str, Change]) -> bool:
        problem = ""
        try:
            self._store.write({key: change and change[1] for key, change in changes.items()})
        except StoreError as error:
            problem = str(error)
        try:
            for change in changes.values():
                if change and self._report_dir:
                    write_report(self._report_dir, change[0])
        except OSError as error:
            problem = problem or f"cannot write a report in {self._report_dir}: {error.strerror}"
        self._note(problem)
        return not problem

    def _note(self, problem: str) -> None:
        if problem and not self.problem:
            log.error("%s; incidents stay in memory until they can be saved", problem)
        elif self.problem and not problem:
            log.info("incidents are being saved again")
        self.problem = problem
