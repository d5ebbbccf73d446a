"""What is stored survives a wrong clock and a second sidecar."""

import contextlib
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from support.sidecar import SidecarProcess, rankwatch

DATA = Path(__file__).parents[1] / "data"
DAY = 24 * 3600
CLOCK = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text() or 0)
"""


def stored():
    return [json.loads(rankwatch(command, "--json").stdout) for command in ("incidents", "report")]


def test_a_clock_that_is_40_days_ahead_deletes_nothing(unstarted_sidecar, start, folder):
    (folder / "sitecustomize.py").write_text(CLOCK)
    (offset := folder / "offset").write_text("0")
    env = os.environ | {"PYTHONPATH": str(folder)}
    sidecar = unstarted_sidecar.start(env=env)
    start("faults.wrong_reduction").succeed()
    sidecar.ended_jobs()
    before = stored()
    offset.write_text(str(40 * DAY))
    time.sleep(2)
    assert stored() == before
    sidecar.stop()
    sidecar.start(env=env)  # as on a host that boots with it
    start("faults.wrong_reduction", RANKWATCH_JOB="later").succeed()
    sidecar.ended_jobs()
    assert sidecar.incidents()[0]["opened_at"] > time.time() + 39 * DAY
    sidecar.stop()
    assert stored()[0]["incidents"][1:] == before[0]["incidents"]
    assert json.loads(rankwatch("report", "train", "--json").stdout) == before[1]


def test_a_second_daemon_on_a_state_folder_is_refused(sidecar, folder):
    done = rankwatch("daemon", f"--socket={folder}/second.sock", timeout=60)
    assert (
        done.returncode == 1
        and f"another sidecar is using the state folder {sidecar.state_dir}" in done.stderr
    )


def test_a_second_sidecar_of_run_overwrites_nothing_and_loses_nothing(sidecar, start, folder):
    first = start("recorded.steps", size=2, RANKWATCH_JOB="first")
    sidecar.job(lambda job: job["steps"])
    second = SidecarProcess(folder)
    second.socket = folder / "second.sock"
    second.start("--exit-when-idle=10m")
    try:
        start("faults.wrong_reduction", socket=second.socket).succeed()
        incident = second.incident(lambda found: not found["open"])
        first.allow("end")
        sidecar.ended_jobs()
        finished = sidecar.report()
        assert (
            "no record of a job 'first'" in rankwatch("report", "first", f"--socket={second.socket}").stderr
        )
        sidecar.stop()
    finally:
        second.stop()
    for has_taken_it_in in (False, True):
        assert json.loads(rankwatch("report", "first", "--json").stdout) == finished
        assert json.loads(rankwatch("explain", "--json").stdout) == incident
        assert len(list(folder.glob("state/**/incidents.sqlite"))) == 2 - has_taken_it_in
        if not has_taken_it_in:
            sidecar.start()


@pytest.mark.parametrize("version", [1, 2])
def test_a_sidecar_serves_a_released_store_whole(unstarted_sidecar, version):
    unstarted_sidecar.state_dir.mkdir()
    path = shutil.copy(DATA / f"store-v{version}.sqlite", unstarted_sidecar.state_dir / "incidents.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as store:
        tables = ("incidents", "attempts")[:version]
        rows = [
            [json.loads(text) for (text,) in store.execute(f"SELECT document FROM {each}")] for each in tables
        ]
    sidecar = unstarted_sidecar.start()
    served = {each["id"]: each for each in sidecar.incidents()}
    assert rows[0] and all(holds(served[each["id"]], each) for each in rows[0])
    if version == 2:
        written = json.loads((DATA / "job-report-v1.json").read_text())["report"]
        assert len(rows[1]) == 2 and holds(sidecar.report(), written | {"operations": []})
        assert holds(json.loads(rankwatch("report", DATA / "job-report-v1.json", "--json").stdout), written)


def holds(now, then):
    """All that was there still is."""
    if isinstance(then, dict):
        return all(holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then
