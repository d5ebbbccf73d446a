"""Real ranks, each running a function from tests/programs."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil

from support.ports import reserve_port
from support.waiting import until

PROGRAMS = Path(__file__).parent.parent / "programs"
QUIET_TORCH = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
PTRACE_DENIED = {"RANKWATCH_PY_SPY": str(PROGRAMS / "denied-py-spy")}


class Ranks:
    """`program` is `module.function`. The function gets its rank, and talks to the test through `kit`."""

    def __init__(self, fork_server, folder, socket, program, size=3, env=None, own=None):
        folder.mkdir()
        folder.chmod(0o777)  # for ranks of other users
        self._fork_server, self.folder, self.size = fork_server, folder, size
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "JOB_FOLDER": str(folder)}
        shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "RANKWATCH_JOB": "train"}
        shared |= {"RANKWATCH": "1", "RANKWATCH_SOCKET": str(socket), **(env or {})}
        self.pids = [
            fork_server.ask(
                argv=[str(PROGRAMS / "main.py"), program],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (own[rank] if own else {}),
                log=str(folder / f"{rank}.log"),
            )
            for rank in range(size)
        ]

    def statuses(self):
        return [self._fork_server.ask(pid=pid) for pid in self.pids]

    def wait(self):
        until(lambda: None not in self.statuses(), lambda: f"the ranks to exit:\n{self.logs()}", 150)
        return self.statuses()

    def succeed(self):
        assert self.wait() == [0] * self.size, self.logs()
        return self

    def signal(self, number, ranks=None, group=False):
        for rank in range(self.size) if ranks is None else ranks:
            self._fork_server.ask(pid=self.pids[rank], signal=number, group=group)

    def log(self, rank):
        path = self.folder / f"{rank}.log"
        return path.read_text() if path.exists() else ""

    def logs(self):
        return "\n".join(f"--- rank {rank}\n{self.log(rank)}" for rank in range(self.size))

    def warnings(self, rank):
        return [line for line in self.log(rank).splitlines() if line.startswith("rankwatch: warning")]

    def reach(self, point):
        """Wait for all ranks to call `kit.reach(point)`."""

        def all_are_there():
            gone = None not in self.statuses()
            there = len(list(self.folder.glob(f"{point}.*"))) == self.size
            assert there or not gone, f"the ranks exited before {point}:\n{self.logs()}"
            return there

        until(all_are_there, lambda: f"{point}:\n{self.logs()}")
        return self

    def allow(self, point):
        (self.folder / f"allow-{point}").touch()

    def result(self, rank):
        return json.loads((self.folder / f"result-{rank}.json").read_text())

    def relays(self):
        found = []
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error):
                ours = process.info["name"] == "rankwatch-relay" and process.status() != psutil.STATUS_ZOMBIE
                if ours and process.environ().get("JOB_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def close(self):
        until(lambda: all(self._has_own_group(pid) for pid in self.pids), "the ranks to start")
        self.signal(signal.SIGKILL, group=True)
        self.wait()

    @staticmethod
    def _has_own_group(pid):
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(pid) == pid
        return True
