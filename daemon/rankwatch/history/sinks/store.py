"""Incidents and attempts on disk: one SQLite file in the state folder, with one JSON document in each row."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankwatch.history.documents import from_document, incident_from_document, to_document
from rankwatch.history.sinks import NO_SPACE, Changes, Folders, IncidentRecord, SinkError
from rankwatch.history.unsaved import UnsavedFile
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident

FILE_NAME = "incidents.sqlite"
SCHEMA_VERSION = 2

_SIDE_PREFIX = "side-"

_BUSY_SECONDS = 5.0


class StoreError(SinkError):
    pass


class StoreUnwritable(StoreError):
    """Its disk is full or failing, which may pass."""


def open_sink(folders: Folders) -> Store:
    return Store(folders.state_dir)


class Store:
    """Opens the file for each call, so that any thread may call and a restored file is picked up."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        self.unsaved = UnsavedFile(state_dir)

    @staticmethod
    def side_folder(state_dir: Path, number: int) -> Path:
        return state_dir / f"{_SIDE_PREFIX}{number}"

    def take_in(self, side: Store) -> None:
        """Moves its rows here. Those of one run are newer there, since it ran after this store's writer."""
        stored, _ = side.load_rows()
        side.write({each.incident.id: each for each in side.left_unsaved(stored)})
        with self._connection("rwc") as connection:
            _create(connection)
            connection.execute("ATTACH ? AS side", (f"{side.path.absolute().as_uri()}?mode=rw",))
            connection.execute("INSERT OR REPLACE INTO main.incidents SELECT * FROM side.incidents")
            connection.execute("INSERT OR REPLACE INTO main.attempts SELECT * FROM side.attempts")
            connection.commit()
            side.path.unlink()
        side.unsaved.write([])

    def prepare(self) -> None:
        """Make the file if it is missing, and fail now if it cannot be written."""
        with self._connection("rwc") as connection:
            _create(connection)

    def load(self) -> tuple[list[Incident], int]:
        """As `load_rows`, with what their writer has had no time to store."""
        noted = self.unsaved.read()  # first, since a running writer moves them from there to the rows
        stored, damaged = self.load_rows()
        latest = {each.id: each for each in (*stored, *(new.incident for new in _newer(noted, stored)))}
        return sorted(latest.values(), key=lambda incident: incident.opened_at), damaged

    def left_unsaved(self, stored: list[Incident]) -> list[IncidentRecord]:
        """`stored` is from `load_rows`. A store that has been moved away has left nothing."""
        return _newer(self.unsaved.read(), stored) if self.exists() else []

    def load_rows(self) -> tuple[list[Incident], int]:
        """The incidents, oldest first, and the number of rows that could not be read."""
        if not self.exists():
            return [], 0
        incidents, damaged = [], 0
        # Not "ro": what a killed writer left half done must be rolled back first.
        with self._connection("rw") as connection:
            if not _schema_version(connection):
                return [], 0
            for (text,) in connection.execute("SELECT document FROM incidents"):
                try:
                    incidents.append(incident_from_document(json.loads(text)))
                except (ValueError, TypeError):
                    damaged += 1
        return sorted(incidents, key=lambda incident: incident.opened_at), damaged

    def write(self, changes: Changes) -> None:
        """All or nothing."""
        with self._connection("rwc") as connection:
            if _schema_version(connection) < SCHEMA_VERSION:
                _create(connection)
            for incident_id, entry in changes.items():
                connection.execute("DELETE FROM incidents WHERE id = ?", (incident_id,))
                if entry is not None:
                    connection.execute("INSERT INTO incidents VALUES (?, ?)", (incident_id, entry.document))

    def load_attempts(self) -> list[Attempt]:
        """Less the rows that cannot be read."""
        attempts: list[Attempt] = []
        if self.exists():
            with self._connection("rw") as connection:
                has_them = _schema_version(connection) >= 2
                for (text,) in connection.execute("SELECT document FROM attempts") if has_them else ():
                    with contextlib.suppress(ValueError, TypeError):
                        attempts.append(from_document(json.loads(text), Attempt()))
        return attempts

    def write_attempts(self, changes: Mapping[str, Attempt | None]) -> None:
        with self._connection("rwc") as connection:
            if _schema_version(connection) < SCHEMA_VERSION:
                _create(connection)
            for run, attempt in changes.items():
                connection.execute("DELETE FROM attempts WHERE run = ?", (run,))
                if attempt is not None:
                    document = json.dumps(to_document(attempt), separators=(",", ":"))
                    connection.execute("INSERT INTO attempts VALUES (?, ?)", (run, document))

    def exists(self) -> bool:
        try:
            return self.path.exists()
        except OSError as error:
            raise StoreError(f"cannot use the state folder {self.path.parent}: {error.strerror}") from error

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            if mode == "rwc":
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                _keep_private(self.path)
            address = f"{self.path.absolute().as_uri()}?mode={mode}"
            with (
                contextlib.closing(sqlite3.connect(address, _BUSY_SECONDS, uri=True)) as connection,
                connection,
            ):
                if (version := _schema_version(connection)) > SCHEMA_VERSION:
                    raise StoreError(
                        f"{self.path} has schema version {version}, and this release reads version"
                        f" {SCHEMA_VERSION}; upgrade rankwatch or use another --state-dir"
                    )
                yield connection
        except OSError as error:
            kind = StoreUnwritable if error.errno in NO_SPACE else StoreError
            raise kind(f"cannot use the state folder {self.path.parent}: {error.strerror}") from error
        except sqlite3.Error as error:
            # A damaged file gives a plain DatabaseError.
            kind = StoreUnwritable if isinstance(error, sqlite3.OperationalError) else StoreError
            raise kind(f"cannot use the incident store {self.path}: {error}") from error


def side_stores(state_dir: Path) -> list[Store]:
    """Of sidecars that ran while another had the state folder."""
    with contextlib.suppress(OSError):
        return [Store(each.parent) for each in sorted(state_dir.glob(f"{_SIDE_PREFIX}*/{FILE_NAME}"))]
    return []


def _newer(noted: list[IncidentRecord], stored: list[Incident]) -> list[IncidentRecord]:
    """After a power cut, a note may be older than its row."""
    stored_at = {each.id: each.updated_at for each in stored}
    return [each for each in noted if each.incident.updated_at >= stored_at.get(each.incident.id, 0)]


def _keep_private(path: Path) -> None:
    """It has all users' jobs, and its folder may be open to them. SQLite gives its journal the same mode."""
    if not path.exists():  # closing a descriptor would release the locks of another thread's connection
        path.touch(0o600)
    if path.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):  # it is another user's, or its file system has no modes
            path.chmod(0o600)


def _create(connection: sqlite3.Connection) -> None:
    """Also migrates version 1, which lacks only the attempts."""
    connection.execute("PRAGMA auto_vacuum = FULL")
    connection.execute("CREATE TABLE IF NOT EXISTS incidents (id TEXT PRIMARY KEY, document TEXT NOT NULL)")
    connection.execute("CREATE TABLE IF NOT EXISTS attempts (run TEXT PRIMARY KEY, document TEXT NOT NULL)")
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _schema_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
