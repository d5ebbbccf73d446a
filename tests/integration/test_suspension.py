"""A job whose processes are all stopped for a while, as by `scontrol suspend`."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from support.sidecar import rankwatch, verdict
from support.waiting import until

pytestmark = pytest.mark.measures_time

FREEZER = Path("/sys/fs/cgroup/freezer")


@contextlib.contextmanager
def stopped(pids):
    """They go on one after another."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.05)


@contextlib.contextmanager
def frozen(pids):
    if not os.access(FREEZER, os.W_OK):
        pytest.skip("needs a freezer cgroup")
    group = FREEZER / f"rankwatch-test-{os.getpid()}"
    group.mkdir()
    try:
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        (group / "freezer.state").write_text("FROZEN")
        yield
    finally:
        (group / "freezer.state").write_text("THAWED")
        until(lambda: _is_removed(group), "the cgroup to empty")


def _is_removed(group):
    """A relay's py-spy can start or end in it meanwhile."""
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (FREEZER / "cgroup.procs").write_text(pid)
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()


def everything(ranks):
    return [*ranks.pids, *(relay.pid for relay in ranks.relays())]


@pytest.mark.parametrize(
    ("how", "who", "host_of"),
    [
        (stopped, "ranks", [0, 0]),
        (stopped, "relays", [0, 1]),
        (stopped, "sidecars", [0, 1]),
        (frozen, "relays", [0, 0]),
    ],
)
def test_a_suspension_is_a_part_of_its_own_and_nobodys_fault(cluster, how, who, host_of):
    """`who` is stopped along with those before it. Rank 0 mostly waits for rank 1, in a collective."""
    ranks = cluster.start("recorded.steps", host_of)
    sidecar = cluster[host_of[-1]]
    sidecar.job(lambda job: job["steps"] > 20)
    pids = [*ranks.pids] if who == "ranks" else everything(ranks)
    pids += [each.process.pid for each in cluster.sidecars if who == "sidecars"]
    ranks.allow("hang-0")
    until((ranks.folder / "go-0.1").exists, "rank 0 to wait")
    with how(pids):
        began = time.monotonic()
        ranks.allow("go-0")
        if who != "sidecars":
            sidecar.job(lambda job: job["suspended"])
            assert "train  suspended" in rankwatch("status", f"--socket={sidecar.socket}").stdout
            assert sidecar.samples("job_suspended")[0].value == 1
        time.sleep(max(began + 5 - time.monotonic(), 0))
        seconds = time.monotonic() - began
    steps = sidecar.job()["steps"]
    sidecar.job(lambda job: job["steps"] > steps + 30 and not job["suspended"])
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    report = sidecar.report()
    assert report["split"]["suspended"] == pytest.approx(seconds, abs=0.6)
    assert report["split"]["hangs"] == 0 and sum(each["seconds"] for each in report["lost_to_ranks"]) < 1
    assert [each.incidents() for each in cluster.sidecars] == [[]] * len(cluster.sidecars)
    assert not ranks.warnings(0)
    assert max(sidecar.by_rank("caused_wait_seconds_total").values()) < 1


def test_a_hang_outlasts_a_suspension_and_is_not_charged_for_it(sidecar, start):
    ranks = start("recorded.steps", size=2)
    sidecar.job(lambda job: job["steps"] > 20)
    ranks.allow("hang-0")
    first = sidecar.incident()
    with stopped(everything(ranks)):
        time.sleep(4)
    resumed_at = time.time()
    sidecar.incident(lambda found: found["updated_at"] > resumed_at + 1)
    for point in ("go-0", "end"):
        ranks.allow(point)
    own = ranks.succeed().result(1)["hangs"][0] - 4
    sidecar.ended_jobs()
    incident = sidecar.incident()
    assert (incident["id"], verdict(incident)) == (first["id"], ("absent", [1], []))
    assert [incident["lost_seconds"], sidecar.report()["split"]["hangs"]] == pytest.approx([own] * 2, abs=0.7)


def test_a_timeout_that_a_suspension_has_used_up_has_no_culprit(sidecar, start):
    ranks = start("recorded.steps", size=2, TIMEOUT="3")
    sidecar.job(lambda job: job["steps"] > 20)
    ranks.allow("hang-0")
    until((ranks.folder / "go-0.1").exists, "rank 0 to wait")
    with stopped(everything(ranks)):
        time.sleep(4)
    until(lambda: ranks.statuses()[0], "rank 0 to time out")
    ranks.allow("go-0")
    ranks.wait()
    sidecar.ended_jobs()
    incident = sidecar.incident()
    assert verdict(incident) == ("failed", [], []) and "suspended" in incident["summary"], incident
    assert sidecar.report()["lost_to_ranks"] == [] or sidecar.report()["lost_to_ranks"][0]["seconds"] < 1


def test_one_stopped_host_of_two_is_no_suspension(cluster):
    ranks = cluster.start("recorded.steps", [0, 1])
    cluster[0].job(lambda job: job["steps"] > 20)
    ranks.allow("hang-0")
    until((ranks.folder / "go-0.1").exists, "rank 0 to wait")
    with stopped(ranks.pids[1:]):
        assert verdict(cluster[0].incident()) == ("absent", [1], [])
        assert not cluster[1].job()["suspended"]
    for point in ("go-0", "end"):
        ranks.allow(point)
    cluster[0].ended_jobs()
    split = cluster[0].report()["split"]
    assert split["suspended"] == 0 and split["hangs"] >= 2
