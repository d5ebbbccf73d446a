"""A real two-node torchrun in network namespaces of the test's own, with clocks an hour apart."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rankwatch.client import Client, SidecarUnavailable
from support.ranks import PROGRAMS
from support.sidecar import RANKWATCH, describe
from support.waiting import until

ADDRESSES = ["10.231.0.1", "10.231.0.2"]
CUT = "table inet cut { chain input { type filter hook input priority 0; iifname wire drop; }; }"


def verdict(incident):
    return incident.kind, incident.culprits, incident.suspects


class Node:
    """Its namespace has no name, and goes with the process that holds it."""

    def __init__(self, folder, number):
        self.folder, self.number, self.socket = folder, number, folder / f"node{number}.sock"
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], stdin=-1, stdout=-1)
        self.inside = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        self.job = None
        if not self.holder.stdout.readline():
            pytest.skip("network namespaces cannot be made here")

    def do(self, *command, **options):
        subprocess.run([*self.inside, *command], check=True, text=True, **options)

    def train(self):
        clock = ["unshare", "--time", f"--monotonic={3600 * self.number}", "--fork"]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        launcher += [f"--node-rank={self.number}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        flags = [
            f"--socket={self.socket}",
            f"--state-dir={self.folder}/state{self.number}",
            "--stall-after=3s",
        ]
        env = os.environ | {
            "JOB_FOLDER": str(self.folder),
            "GLOO_SOCKET_IFNAME": "wire",
            "OMP_NUM_THREADS": "1",
        }
        del env["RANKWATCH_PEER_LISTEN"]  # as a user has it, which is safe inside a namespace
        command = [
            *RANKWATCH,
            "run",
            *flags,
            "--",
            *launcher,
            PROGRAMS / "main.py",
            "faults.stalls_when_told",
        ]
        with (self.folder / f"node{self.number}.log").open("w") as log:
            self.job = subprocess.Popen([*self.inside, *clock, *command], env=env, stdout=log, stderr=log)

    def ask(self, question):
        with contextlib.suppress(SidecarUnavailable), Client(self.socket) as client:
            return question(client)
        return []

    def open_incidents(self):
        return [each for each in self.ask(Client.incidents) if each.open]

    def critical_incidents(self):
        return [each for each in self.open_incidents() if each.severity == "critical"]

    def hears_all(self):
        return [job for job in self.ask(Client.jobs) if job.watched_ranks == 4]

    def close(self):
        family = psutil.Process(self.job.pid).children(recursive=True) if self.job else []
        sidecar = describe(self.socket)
        for pid in [*(each.pid for each in family), *([sidecar.pid] if sidecar else [])]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in filter(None, (self.job, self.holder)):
            process.kill()
            process.wait()


@pytest.fixture
def nodes(folder):
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "unshare", "nsenter"))):
        pytest.skip("needs root, ip, nft, unshare and nsenter")
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(contextlib.closing(Node(folder, number))) for number in range(2)]
        made[0].do(
            "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", str(made[1].holder.pid)
        )
        for node, address in zip(made, ADDRESSES, strict=True):
            node.do(
                "ip", "-batch", "-", input=f"addr add {address}/24 dev wire\nlink set wire up\nlink set lo up"
            )
        yield made


@pytest.mark.measures_time
def test_two_nodes_through_a_cut_link_and_a_killed_lead(nodes, folder):
    first, second = nodes
    for node in nodes:
        node.train()
    until(second.hears_all, lambda: (folder / "node1.log").read_text(), 150)

    first.do("nft", "-f", "-", input=CUT)
    for node in nodes:
        (incident,) = until(node.critical_incidents, "the cut")
        assert verdict(incident) == ("unreachable", [], [])
    first.do("nft", "delete", "table", "inet", "cut")
    until(lambda: not first.open_incidents() and not second.open_incidents(), "the link to heal", 90)

    lead = describe(first.socket).pid
    os.kill(lead, signal.SIGKILL)
    until(lambda: (sidecar := describe(first.socket)) and sidecar.pid != lead, "run to restart the lead")
    restarted_at = time.monotonic()
    until(first.hears_all, "the whole picture")
    assert time.monotonic() - restarted_at < 5

    (folder / "allow-stall").touch()
    for node in nodes:
        until(lambda: list(map(verdict, node.open_incidents())) == [("absent", [1], [])], "the verdict")  # noqa: B023
        assert [each for each in node.ask(Client.incidents) if each.culprits not in ([], [1])] == []
    until(lambda: "Rank 1 has not come" in (folder / "node1.log").read_text(), "the other node's log")
