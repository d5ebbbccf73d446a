"""A job behaves the same bare, under RANKWATCH=1 and under `rankwatch run`, on either tap."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

from support.containers import CONTAINER, needs_containers
from support.ranks import PROGRAMS
from support.sidecar import RANKWATCH
from support.waiting import until

PAIRS = ["variable-python", "run-native"], ["variable-native", "run-python"]
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
OWN_EXIT_CODE = 7


def shell(script):
    return "bash", "-c", script, "-"


def pipe_without_reader(stack):
    reader, writer = os.pipe()
    os.close(reader)
    stack.callback(os.close, writer)
    return writer


def full_pipe(stack):
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    stack.callback(os.close, writer)
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    return writer


def send_every_signal(job):
    for number in CATCHABLE:
        job.process.send_signal(number)
        until((job.home / f"caught-{number}").exists, f"signal {number} to reach the job")


def killed_by(number):
    def send(job):
        job.process.send_signal(number)
        job.process.wait(60)

    return send


def suspend_and_resume(job):
    """As Ctrl-Z and `fg` do. A shell waits for the process that it started to stop."""
    os.killpg(job.process.pid, signal.SIGTSTP)
    until(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED, "it to stop")
    os.killpg(job.process.pid, signal.SIGCONT)


@dataclass
class Surroundings:
    program: str = "plain"
    around_all: tuple = ()
    around_the_trainer: tuple = ()
    stderr: object = None
    meanwhile: object = None
    exit_code: int = OWN_EXIT_CODE


SURROUNDINGS = {
    "usual": Surroundings("prints"),
    "stderr_full": Surroundings(around_all=shell('exec "$@" 2>/dev/full')),
    "stderr_without_reader": Surroundings(stderr=pipe_without_reader),
    "stderr_unread": Surroundings(stderr=full_pipe),
    "stderr_closed": Surroundings(around_all=shell('exec "$@" 2>&-')),
    "all_streams_closed": Surroundings(around_all=shell('exec "$@" <&- >&- 2>&-')),
    "sigchld_ignored": Surroundings(around_all=("env", "--ignore-signal=CHLD", "--block-signal=USR2")),
    "every_signal_caught": Surroundings("catches_signals", meanwhile=send_every_signal),
    "alarm": Surroundings(meanwhile=killed_by(signal.SIGALRM), exit_code=128 + signal.SIGALRM),
    "suspended": Surroundings(meanwhile=suspend_and_resume),
    "event_loop": Surroundings("has_an_event_loop"),
    "ptracer_any": Surroundings("lets_anyone_trace_it"),
    "subreaper": Surroundings("is_a_subreaper"),
    "pid_1": Surroundings("waits_for_all_children", around_the_trainer=CONTAINER),
    "collector_off": Surroundings("initialises_often"),
}


class Job:
    def __init__(self, stack, folder, way, surroundings):
        self.way, self.home = way, folder / way
        self.home.mkdir()
        self.stdout, self.stderr = folder / f"{way}.out", folder / f"{way}.err"
        how, _, tap = way.partition("-")
        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        env |= {"HOME": str(self.home), "TMPDIR": str(self.home), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"RANKWATCH": str(int(how == "variable")), "RANKWATCH_TAP": tap, "RANKWATCH_JOB": way}
        env["RANKWATCH_DEVICE_TIMING"] = "wrong"  # so that the hooks have a warning to print
        command = [*surroundings.around_all, *([*RANKWATCH, "run", "--"] if how == "run" else [])]
        command += [
            *surroundings.around_the_trainer,
            sys.executable,
            PROGRAMS / "guest.py",
            surroundings.program,
        ]
        stderr = stack.enter_context(self.stderr.open("w"))
        self.process = subprocess.Popen(
            command,
            env=env,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(self.stdout.open("w")),
            stderr=surroundings.stderr(stack) if surroundings.stderr else stderr,
            preexec_fn=os.setpgrp,  # in a session of its own it could not be suspended
        )
        stack.callback(self._kill)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home):
                    found.append(process)
        return found

    def outcome(self):
        status = self.process.wait(60)
        until(lambda: not self.processes(), lambda: f"{self.way} to leave none of {self.processes()}", 10)
        lines = self.stderr.read_text().splitlines()
        return {
            "exit code": 128 - status if status < 0 else status,
            "stdout": self.stdout.read_text(),
            "stderr": [line for line in lines if not line.startswith("rankwatch: ")],
            "files": {path.name: path.is_file() and path.read_text() for path in self.home.rglob("*")},
        }

    def _kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_containers] * (name == "pid_1")) for name in SURROUNDINGS]
)
def test_the_job_does_not_notice(native_tap, unstarted_sidecar, folder, pytestconfig, name):
    is_full = name == "usual" or pytestconfig.getoption("full_matrix")
    ways = PAIRS[0] + PAIRS[1] if is_full else PAIRS[list(SURROUNDINGS).index(name) % 2]
    # Jobs that are ready wait for the slowest, which must not pass for being idle.
    sidecar = unstarted_sidecar.start("--idle-after=10m")
    surroundings = SURROUNDINGS[name]
    with contextlib.ExitStack() as stack:
        jobs = [Job(stack, folder, way, surroundings) for way in ["bare", *ways]]

        def watched():
            return {job["name"] for job in sidecar.jobs() if job["ranks"][0]["operations"] >= 3}

        until(lambda: watched() == set(ways), lambda: [job.stderr.read_text() for job in jobs])
        for job in jobs:
            until((job.home / "ready").exists, job.stderr.read_text)
            if surroundings.meanwhile:
                surroundings.meanwhile(job)
            (job.home / "go").touch()
        bare = jobs[0].outcome()
        assert bare["exit code"] == surroundings.exit_code, bare
        assert {job.way: job.outcome() for job in jobs[1:]} == dict.fromkeys(ways, bare)
        if name == "usual":
            assert all("rankwatch: warning" in job.stderr.read_text() for job in jobs[1:])
