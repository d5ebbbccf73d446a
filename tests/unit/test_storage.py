"""The incident store and report files. tests/data holds one of each for every released format."""

import contextlib
import json
import shutil
import sqlite3
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankwatch.history.documents import to_document
from rankwatch.history.incidents import registry
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.history.report_format import MAX_REPORT_BYTES, ReportError, read_report, write_report
from rankwatch.history.sink_writer import SinkWriters
from rankwatch.history.sinks import IncidentRecord
from rankwatch.history.sinks.store import Store
from rankwatch.history.unsaved import MAX_UNSAVED, UnsavedFile
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident
from support.sim import MemorySink
from support.waiting import until

DATA = Path(__file__).parent.parent / "data"
REPORT = DATA / "report-v1.json"


def closed(number, at=0.0, **fields):
    return Incident(id=str(number), kind="absent", opened_at=at + number, closed_at=at + number, **fields)


def kept(incidents):
    return [incident.id for incident in incidents.incidents()]


def assert_holds(document, original):
    """Later releases may add fields."""
    if isinstance(original, dict):
        for name, value in original.items():
            assert_holds(document[name], value)
    elif isinstance(original, list):
        for mine, theirs in zip(document, original, strict=True):
            assert_holds(mine, theirs)
    else:
        assert document == original


def test_version_1_files_open_whole(tmp_path):
    original = json.loads(REPORT.read_text())["incident"]
    assert_holds(to_document(read_report(REPORT)), original)
    shutil.copy(DATA / "store-v1.sqlite", tmp_path / "incidents.sqlite")
    store = Store(tmp_path)
    store.prepare()
    (incident,), damaged = store.load()
    assert_holds(to_document(incident), original)
    assert damaged == 0


@pytest.mark.parametrize("first_write", ["prepare", "write", "write_attempts"])
def test_a_store_of_version_1_is_read_as_it_is_and_migrates_at_its_first_write(tmp_path, first_write):
    store, attempt = Store(tmp_path), Attempt(run="a", steps=7)
    shutil.copy(DATA / "store-v1.sqlite", store.path)
    before = store.load()
    assert store.load_attempts() == [] and store.path.read_bytes() == (DATA / "store-v1.sqlite").read_bytes()
    getattr(store, first_write)(*[{}] * (first_write != "prepare"))
    with contextlib.closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,)
    store.write_attempts({"a": attempt})
    assert (store.load(), store.load_attempts()) == (before, [attempt])


def test_the_oldest_closed_incidents_make_room_on_disk_too(tmp_path):
    store = Store(tmp_path)
    saver = SinkWriters([store], store.unsaved)
    incidents = registry.IncidentRegistry([], saver)
    incidents.put(closed(0, open=True))
    for number in range(1, registry.MAX_INCIDENTS + 5):
        incidents.put(closed(number))
    saver.close()
    expected = ["0", *map(str, range(6, registry.MAX_INCIDENTS + 5))]
    assert kept(incidents)[::-1] == [incident.id for incident in store.load()[0]] == expected


def test_incidents_expire_by_age_and_by_size(monkeypatch):
    incidents = registry.IncidentRegistry([closed(1), closed(2, at=100), closed(3, at=100)], MemorySink())
    incidents.expire(registry.MAX_AGE_SECONDS + 50)
    assert kept(incidents) == ["3", "2"]
    monkeypatch.setattr(registry, "MAX_BYTES", len(incidents.get("3", ADMINISTRATOR).document))
    incidents.expire(200)
    assert kept(incidents) == ["3"]


def test_one_jobs_flood_evicts_its_own_warnings_first():
    stored = [closed(0, job="a", severity="critical"), closed(1, job="b", severity="warning")]
    incidents = registry.IncidentRegistry(
        [*stored, closed(2, job="noisy", severity="critical")], MemorySink()
    )
    for number in range(3, registry.MAX_INCIDENTS + 50):
        incidents.put(closed(number, job="noisy", severity="warning"))
    assert (
        kept(incidents)[::-1][:4] == ["0", "1", "2", "53"] and len(kept(incidents)) == registry.MAX_INCIDENTS
    )


def test_old_critical_incidents_leave_room_for_new_warnings():
    stored = [
        closed(number, job=str(number), severity="critical") for number in range(registry.MAX_INCIDENTS)
    ]
    incidents = registry.IncidentRegistry(stored, MemorySink())
    incidents.put(closed(5_000, severity="warning"))
    assert (kept(incidents)[0], kept(incidents)[-1]) == ("5000", "1")


def test_a_damaged_row_is_counted_and_the_rest_is_read(tmp_path):
    store = Store(tmp_path)
    documents = {"1": json.dumps(to_document(closed(1))), "2": "{", "3": "[]"}
    store.write({key: IncidentRecord(Incident(), document) for key, document in documents.items()})
    assert store.load() == ([closed(1)], 2)
    assert sqlite3.connect(store.path).execute("SELECT count(*) FROM incidents").fetchone() == (3,)


def record(number, updated_at, summary=""):
    incident = closed(number, updated_at=updated_at, summary=summary)
    return IncidentRecord(incident, json.dumps(to_document(incident)))


@pytest.mark.parametrize("is_a_side_store", [False, True])
def test_what_was_left_unsaved_is_read_unless_it_is_older_or_damaged(tmp_path, is_a_side_store):
    store = Store(tmp_path / "left")
    store.write({"1": record(1, 5, "stored"), "2": record(2, 5, "stored")})
    store.unsaved.write([record(1, 4, "noted"), record(2, 5, "noted"), record(3, 1, "noted")])
    (path,) = store.path.parent.glob("unsaved*")
    path.write_bytes(b"\0\0\xff\n[]\n" + path.read_bytes() + b'{"id": "4", "ki')
    assert path.stat().st_mode & 0o077 == 0
    assert [each.incident.id for each in store.left_unsaved(store.load_rows()[0])] == ["2", "3"]
    if is_a_side_store:
        side, store = store, Store(tmp_path)
        store.take_in(side)
        assert not path.exists()
    assert [each.summary for each in store.load()[0]] == ["stored", "noted", "noted"]


def test_only_the_latest_incidents_are_noted_for_a_sink_that_hangs(tmp_path):
    unsaved, goes_on = UnsavedFile(tmp_path), threading.Event()
    writers = SinkWriters([SimpleNamespace(write=lambda changes: changes and goes_on.wait(60))], unsaved)
    for number in range(MAX_UNSAVED + 3):
        writers.submit(str(number), record(number, 0))
    latest = list(map(str, range(3, MAX_UNSAVED + 3)))
    until(lambda: [each.incident.id for each in unsaved.read()] == latest, "the note")
    goes_on.set()
    writers.close()
    assert not list(tmp_path.iterdir())


def test_a_jobs_name_cannot_put_a_report_elsewhere(tmp_path):
    path = write_report(tmp_path / "reports", closed(1, job="../../etc/x y"))
    assert list((tmp_path / "reports").iterdir()) == [path] and read_report(path).job == "../../etc/x y"


def test_a_failed_write_leaves_the_earlier_report(tmp_path, monkeypatch):
    path = write_report(tmp_path, closed(1, summary="first"))

    def no_space(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", no_space)
    with pytest.raises(OSError):
        write_report(tmp_path, closed(1, summary="second"))
    assert list(tmp_path.iterdir()) == [path] and read_report(path).summary == "first"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_again_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.json").write_text(REPORT.read_text(), encoding, newline="\r\n")
    assert read_report(tmp_path / "r.json") == read_report(REPORT)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: REPORT.read_text()[:500], "is not a rankwatch report"),
        (lambda: "[" * 100_000, "is not a rankwatch report"),
        (lambda: '{"id": "1", "kind": "absent", "culprits": ["one"]}', "culprits"),
        (lambda: '{"format": "rankwatch-incident", "version": 2}', "upgrade rankwatch"),
        (lambda: " " * (MAX_REPORT_BYTES + 1), "larger than the 32 MiB"),
    ],
)
def test_a_bad_report_is_refused_with_a_reason(tmp_path, content, said):
    (tmp_path / "r.json").write_text(content())
    with pytest.raises(ReportError, match=said):
        read_report(tmp_path / "r.json")
