"""`rankwatch daemon` starting, stopping and meeting a hostile machine."""

import contextlib
import json
import resource
import signal
import socket
import sqlite3
import subprocess
import sys

import pytest

from rankwatch.history.sinks import IncidentRecord
from rankwatch.history.sinks.store import Store
from support.sidecar import describe, rankwatch
from support.waiting import until


def refusal(*flags, **options):
    done = rankwatch("daemon", *flags, timeout=60, **options)
    (line,) = done.stderr.splitlines()
    assert done.returncode != 0 and line.startswith("rankwatch: ")
    return line


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--stall-after", "soon"], "'soon' is not a duration"),
        (["--stall-after", "0"], "longer than 0"),
        (["--http", "19400"], "not HOST:PORT"),
        (["--colour"], "No such option"),
        (["--socket", "/tmp/" + "x" * 120], "longer than the 107 bytes"),
    ],
)
def test_a_bad_flag_gets_one_line(folder, flags, said):
    assert said in refusal(*flags)


def test_flags_can_be_variables(folder):
    assert "'soon' is not a duration" in refusal(env={"RANKWATCH_STALL_AFTER": "soon"})


def test_a_taken_port(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}: Address already in use" in refusal("--http", address)


def test_a_state_folder_that_cannot_be_used(folder):
    (folder / "file").touch()
    assert "cannot use the state folder" in refusal("--state-dir", folder / "file" / "state")


def test_a_store_that_cannot_be_read_is_left_as_it_is(folder):
    store = folder / "state" / "incidents.sqlite"
    store.parent.mkdir()
    store.write_text("not a database " * 100)
    assert "file is not a database" in refusal()
    assert store.read_text() == "not a database " * 100
    store.unlink()
    sqlite3.connect(store).execute("PRAGMA user_version = 99").connection.close()
    assert "schema version 99" in refusal()


def test_a_file_at_the_sockets_path_is_not_deleted(folder):
    (folder / "sidecar.sock").write_text("mine")
    assert "is not a socket" in refusal()
    assert (folder / "sidecar.sock").read_text() == "mine"


def test_a_live_sidecars_socket_is_kept_and_a_stale_one_replaced(sidecar):
    sidecar.process.send_signal(signal.SIGSTOP)
    assert "already listening" in refusal()
    sidecar.process.send_signal(signal.SIGCONT)
    assert describe(sidecar.socket).pid == sidecar.process.pid
    sidecar.stop(signal.SIGKILL)
    assert sidecar.socket.is_socket()
    assert sidecar.start().get("/-/healthy") == "ok\n"
    assert sidecar.stop() == 0


def test_a_full_disk_costs_one_line_and_no_incident(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start(stderr=subprocess.PIPE, text=True)
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (1, unlimited))
    start("faults.wrong_reduction").succeed()
    incident = sidecar.incident(lambda found: not found["open"])
    until(lambda: sidecar.samples("sidecar_store_healthy")[0].value == 0, "the store to fail")
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    until(lambda: sidecar.samples("sidecar_store_healthy")[0].value == 1, "the store to recover")
    sidecar.stop()
    assert sidecar.process.communicate()[1].count("cannot use the incident store") == 1
    assert json.loads(rankwatch("incidents", "--json").stdout) == {"incidents": [incident]}


def test_incidents_are_read_after_their_writer_was_killed_in_the_middle(folder):
    store = Store(folder / "state")
    store.write({"1": IncidentRecord(None, json.dumps({"id": "1", "kind": "absent"}))})
    script = (
        "import os, sqlite3, sys; connection = sqlite3.connect(sys.argv[1])\n"
        "connection.execute('PRAGMA cache_size = 1')\n"  # so that it reaches the file before the commit
        "connection.execute('UPDATE incidents SET document = ?', ['x' * 10**6]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, store.path]).returncode == -signal.SIGKILL
    assert store.path.with_name("incidents.sqlite-journal").exists()
    assert [each["id"] for each in json.loads(rankwatch("incidents", "--json").stdout)["incidents"]] == ["1"]


def test_a_kill_loses_no_incident_that_waits_for_a_slow_store(unstarted_sidecar, start, folder):
    sidecar = unstarted_sidecar.start()
    with contextlib.closing(sqlite3.connect(Store(sidecar.state_dir).path)) as other:
        other.execute("BEGIN IMMEDIATE")  # which holds up writers as a slow disk does, and lets readers in
        start("faults.wrong_reduction").succeed()
        incident = sidecar.incident(lambda found: not found["open"])
        until(lambda: [each for each in sidecar.stored_incidents() if not each.open], "a note of the close")
        sidecar.stop(signal.SIGKILL)
    assert json.loads(rankwatch("incidents", "--json").stdout) == {"incidents": [incident]}
    told = f"--on-incident=(cat; echo) >> {folder}/told"
    assert sidecar.start("--report-dir", folder / "reports", told).incidents() == [incident]
    sidecar.stop()
    notices = filter(None, (folder / "told").read_text().splitlines())
    assert [json.loads(each)["event"] for each in notices] == ["opened", "closed"]
    (report,) = (folder / "reports").glob("*.json")
    assert json.loads(report.read_text())["incident"] == incident
    assert not list(sidecar.state_dir.glob("unsaved*"))
    assert [each.id for each in sidecar.stored_incidents()] == [incident["id"]]


def test_it_starts_on_a_full_disk_and_saves_once_there_is_room(unstarted_sidecar, start):
    unlimited = resource.RLIM_INFINITY
    sidecar = unstarted_sidecar.start(
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, unlimited)),
    )
    assert "cannot use the incident store" in describe(sidecar.socket).store_problem
    start("faults.wrong_reduction").succeed()
    incident = sidecar.incident(lambda found: not found["open"])
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    until(lambda: not describe(sidecar.socket).store_problem, "the store to recover")
    sidecar.stop()
    assert json.loads(rankwatch("incidents", "--json").stdout) == {"incidents": [incident]}


def test_it_writes_reports_and_names_the_host(unstarted_sidecar, start, folder):
    sidecar = unstarted_sidecar.start("--report-dir", folder / "reports", "--host-name", "node-b")
    start("faults.wrong_reduction").succeed()
    incident = sidecar.incident(lambda found: not found["open"])
    sidecar.stop()
    (report,) = (folder / "reports").glob("*.json")
    (of_the_job,) = (folder / "reports" / "jobs").iterdir()
    assert json.loads(of_the_job.read_text())["report"]["incidents"][0]["id"] == incident["id"]
    assert json.loads(report.read_text()) == {
        "format": "rankwatch-incident",
        "version": 1,
        "incident": incident,
    }
    assert incident["evidence"]["ranks"][0]["placement"]["host"] == "node-b"


def test_it_runs_without_torch(folder):
    script = "import sys; sys.modules['torch'] = None; from rankwatch.cli import main; main()"
    command = [sys.executable, "-c", script, "daemon", "--exit-when-idle=100ms"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "listening on" in done.stderr
