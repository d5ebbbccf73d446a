"""A real sidecar process, and the `rankwatch` command."""

import atexit
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.client import Client, SidecarUnavailable
from rankwatch.history.sinks.store import Store
from support.forks import ForkedProcess, ForkServer
from support.waiting import until

RANKWATCH = [sys.executable, "-m", "rankwatch.cli"]
# Forks of one process hash strings alike, which the sidecars of real hosts do not.
_next_server = itertools.cycle(range(3)).__next__


@functools.cache
def _fork_server(number):
    server = ForkServer("sidecar", {})
    atexit.register(server.close)
    return server


def rankwatch(*arguments, env=None, **options):
    command = [*RANKWATCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def describe(socket):
    try:
        with Client(socket) as client:
            return client.sidecar()
    except SidecarUnavailable:
        return None


class SidecarProcess:
    def __init__(self, folder):
        self.socket, self.state_dir = folder / "sidecar.sock", folder / "state"
        self.log_file = folder / "daemon.log"
        self.process, self.stall_after = None, "2s"

    def start(self, *flags, stall_after=None, inside=(), **popen):
        """With `inside` or an option of Popen's it is a new interpreter, and else a fork."""
        arguments = [
            "daemon",
            f"--socket={self.socket}",
            f"--state-dir={self.state_dir}",
            "--http=127.0.0.1:0",
        ]
        arguments += [f"--stall-after={stall_after or self.stall_after}", *map(str, flags)]
        with self.log_file.open("a") as log:
            if inside or popen:
                options = {"stdout": log, "stderr": log} | popen
                self.process = subprocess.Popen([*inside, *RANKWATCH, *arguments], **options)
            else:
                request = {"argv": ["rankwatch", *arguments], "env": dict(os.environ), "log": log.name}
                self.process = ForkedProcess(_fork_server(_next_server()), **request)
        described = until(lambda: describe(self.socket), lambda: f"the sidecar:\n{self.log}")
        self.http, self.peer_address = described.http, described.peer_address
        token_file = self.state_dir / "http-token"
        self._token = token_file.read_text().strip() if token_file.is_file() else ""
        return self

    def stop(self, number=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            for inner in psutil.Process(self.process.pid).children():  # in a container
                inner.send_signal(number)
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)
            return self.process.wait(30)
        return None

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def get(self, path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            urllib.request.Request(f"http://{self.http}{path}", None, headers), timeout=30
        ) as reply:
            return reply.read().decode()

    def _poll(self, path):
        """Without the token, the sidecar searches all the machine's TCP sockets for the caller's."""
        return json.loads(self.get(path, **{"Authorization": f"Bearer {self._token}"} if self._token else {}))

    def incidents(self):
        return self._poll("/api/v1/incidents")["incidents"]

    def stored_incidents(self):
        """What the next sidecar would find."""
        return Store(self.state_dir).load()[0]

    def jobs(self):
        return self._poll("/api/v1/jobs")["jobs"]

    def job(self, ready=lambda job: True):
        """The one job, once all its ranks have been heard."""

        def whole():
            return next((j for j in self.jobs() if j["watched_ranks"] == j["world_size"] and ready(j)), None)

        return until(whole, lambda: f"a job: {self.jobs()}\n{self.log}")

    def report(self):
        return self._poll("/api/v1/report")

    def samples(self, name):
        lines = [line for line in self.get("/metrics").split("\n") if line.startswith(f"rankwatch_{name}")]
        families = text_string_to_metric_families("\n".join(lines))  # which is slow, so it gets only these
        return [
            sample for family in families for sample in family.samples if sample.name == f"rankwatch_{name}"
        ]

    def by_rank(self, name, **labels):
        chosen = [sample for sample in self.samples(name) if labels.items() <= sample.labels.items()]
        return {int(sample.labels["rank"]): sample.value for sample in chosen}

    def incident(self, ready=lambda incident: True):
        """The one incident, once its evidence is in."""

        def settled():
            found = self.incidents()
            assert len(found) <= 1, found
            return found and not found[0]["gathering"] and ready(found[0]) and found[0]

        return until(settled, lambda: f"an incident: {self.incidents()} {self.jobs()}\n{self.log}", 40)

    def ended_jobs(self):
        until(lambda: (jobs := self.jobs()) and all(j["state"] == "ended" for j in jobs), "the jobs to end")
        return self.jobs()


def verdict(incident):
    return incident["kind"], incident["culprits"], incident["suspects"]
