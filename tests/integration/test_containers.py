"""A container's end takes the relays too, and the host's sidecar still knows what happened."""

import os
import platform
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from support.containers import CONTAINER, needs_containers
from support.evidence import named
from support.ports import reserve_port
from support.ranks import PROGRAMS, QUIET_TORCH
from support.sidecar import verdict
from support.waiting import until

pytestmark = needs_containers
GIB = 2**30
needs_exit_codes = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 15), reason="needs Linux 6.15"
)


class Containers:
    """Each has a list of ranks. Alone, a rank is PID 1. Otherwise a shell is, which exits with the first."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, program, layout, used=GIB // 2, sockets=None):
        for version, limit, usage in (("", "max", "current"), ("memory", "limit_in_bytes", "usage_in_bytes")):
            cgroup = self.folder / "cgroup" / version
            cgroup.mkdir()
            (cgroup / f"memory.{limit}").write_text(str(2 * GIB))
            (cgroup / f"memory.{usage}").write_text(str(used))
            (cgroup / "memory.stat").write_text("anon 1")
        self.size = sum(map(len, layout))
        env = os.environ | QUIET_TORCH | {"RANKWATCH": "1", "JOB_FOLDER": str(self.folder)}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "WORLD_SIZE": str(self.size)}
        trainer = shlex.join([sys.executable, str(PROGRAMS / "main.py"), f"in_containers.{program}"])
        for number, ranks in enumerate(layout):
            several = "".join(f"RANK={rank} {trainer} & " for rank in ranks) + "wait -n"
            script = several if ranks[1:] else f"RANK={ranks[0]} exec {trainer}"
            script = f"mount --bind {self.folder}/cgroup /sys/fs/cgroup || exit; {script}"
            own = {"RANKWATCH_SOCKET": str(sockets[number])} if sockets else {}
            with (self.folder / "log").open("a") as log:
                command = [*CONTAINER, "bash", "-c", script]
                self.processes.append(subprocess.Popen(command, env=env | own, stdout=log, stderr=log))

    def once_watched(self, *sidecars):
        until(
            lambda: sum(len(each.by_rank("last_finished_sequence")) for each in sidecars) == self.size,
            (self.folder / "log").read_text,
        )
        return self

    def allow(self):
        (self.folder / "allow-fault").touch()

    def inside(self, number):
        """PID 1 first."""
        return psutil.Process(self.processes[number].pid).children(recursive=True)


@pytest.fixture
def containers(folder):
    made = Containers(folder)
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


def final_incident(sidecar):
    """It has had one verdict only."""
    incident = sidecar.incident(lambda found: not found["open"])
    assert sidecar.log.count(f"incident {incident['id']}") == 1, sidecar.log
    assert incident["close_reason"] == "job_ended" and incident["points_at"] != "hardware"
    return incident


@pytest.mark.both_taps
def test_a_crash_of_pid_1_is_that_ranks_exit(sidecar, containers):
    containers.start("crashes", [[0], [1], [2]])
    containers.once_watched(sidecar).allow()
    incident = final_incident(sidecar)
    assert (verdict(incident), incident["severity"]) == (("exited", [1], []), "critical")
    assert "last used 512 MiB of its memory limit of 2.0 GiB" in incident["summary"]
    assert len(set(sidecar.by_rank("last_finished_sequence").values())) == 1


@needs_exit_codes
@pytest.mark.parametrize("layout", [[[0, 1], [2]], [[0, 1, 2]]])
def test_ranks_that_a_crash_takes_with_their_container_are_not_blamed(sidecar, containers, layout):
    containers.start("crashes", layout)
    containers.once_watched(sidecar).allow()
    incident = final_incident(sidecar)
    assert (
        verdict(incident) == ("exited", [1], []) and "was killed by SIGSEGV" in named(incident)["departure"]
    )


def test_the_last_calls_in_the_ring_outlive_the_relay(sidecar, containers):
    """Gloo aborts rank 0, which is sent too much, within a moment of its call."""
    containers.start("sends_too_much", [[0], [1], [2]])
    containers.once_watched(sidecar).allow()
    assert verdict(final_incident(sidecar)) == ("mismatch", [1], [])


@pytest.mark.parametrize("sees_exit_codes", [True, False])
def test_a_container_that_is_killed_near_its_limit(unstarted_sidecar, containers, sees_exit_codes):
    sidecar = unstarted_sidecar.start(inside=() if sees_exit_codes else CONTAINER)
    containers.start("trains", [[0], [1, 2]], used=int(1.95 * GIB))
    containers.once_watched(sidecar).inside(1)[0].kill()
    incident = final_incident(sidecar)
    assert verdict(incident) == ("exited", [1, 2], []) and "ran out of memory" in incident["advice"]
    assert "last used 1.9 GiB of its memory limit of 2.0 GiB" in incident["summary"]


def test_a_job_whose_only_container_is_killed_has_no_culprit(sidecar, containers):
    containers.start("trains", [[0, 1]])
    containers.once_watched(sidecar).inside(0)[0].kill()
    incident = final_incident(sidecar)
    assert (verdict(incident), incident["severity"]) == (("exited", [], [0, 1]), "warning")


def test_the_lead_hears_that_ranks_are_gone_and_not_that_a_host_is_silent(cluster, containers):
    sidecars = [cluster.add(), cluster.add()]
    containers.start("crashes", [[0], [1]], sockets=[each.socket for each in sidecars])
    cluster.hears(0, 2)
    containers.once_watched(*sidecars).allow()
    incident = final_incident(cluster[0])
    assert verdict(incident) == ("exited", [1], []) and "limit of 2.0 GiB" in incident["summary"]


@pytest.mark.parametrize("how", ["finishes", "is_cancelled"])
def test_a_container_that_ends_in_order_has_no_incident(sidecar, containers, how):
    containers.start("trains", [[0, 1], [2, 3]])
    containers.once_watched(sidecar)
    if how == "finishes":
        containers.allow()
    else:
        for process in [*containers.inside(0), *containers.inside(1)]:
            os.kill(process.pid, signal.SIGTERM) if process.is_running() else None
    until(lambda: [job["state"] for job in sidecar.jobs()] == ["ended"], "the job's end", 20)
    assert sidecar.incidents() == []
