"""`rankwatch top`, in a real terminal and at size."""

import fcntl
import io
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

import pytest
from rich.console import Console, Group

from rankwatch.present.terminal.top import Sample, screen
from rankwatch.proto.v1.query_pb2 import Incident, Job
from support.sidecar import RANKWATCH, rankwatch
from support.waiting import until


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.settings, self.written = termios.tcgetattr(self.device), b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        command = [*RANKWATCH, "top", "--interval=100ms"]
        self.process = subprocess.Popen(
            command, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}, **streams
        )

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.written += os.read(self.keyboard, 65536)
        return re.sub(r"\x1b\[[?\d;]*\w", "", self.written.decode(errors="replace"))

    def shows(self, pattern):
        self.read()
        self.written = b""
        until(lambda: re.search(pattern, self.read()), lambda: f"{pattern} in {self.read()[-3000:]}", 30)

    def is_restored_after_exit(self):
        until(lambda: (self.read(), self.process.poll())[1] is not None, "top to exit")
        self.read()
        left_its_screen = b"\x1b[?1049l" in self.written
        return (
            self.process.returncode == 0
            and left_its_screen
            and termios.tcgetattr(self.device) == self.settings
        )


@pytest.fixture
def terminal(sidecar):
    opened = Terminal()
    yield opened
    opened.process.kill()
    opened.process.wait()
    os.close(opened.keyboard)
    os.close(opened.device)


def test_it_follows_a_hang_and_a_restart_of_the_sidecar(sidecar, start, terminal):
    terminal.shows("No job is being watched")
    ranks = start("faults.late", RANKWATCH_JOB="[red]x")
    terminal.shows(r"caused +step\s+\[red\]x +1 +culprit")
    printed = rankwatch("top", "--interval=100ms").stdout
    assert re.findall(r"x +\d +(\w+)  ", printed)[-3:] == ["culprit", "waiting", "waiting"]
    assert sidecar.incident()["id"] in printed and "\x1b" not in printed
    assert "culprit" not in rankwatch("top", "--interval=10ms", "--job=other").stdout
    ranks.allow("late")
    terminal.shows("1 running job, 0 open incidents")
    sidecar.stop()
    terminal.shows("Not current: no sidecar is listening")
    sidecar.start()
    terminal.shows("q quits")
    os.write(terminal.keyboard, b"q")
    assert terminal.is_restored_after_exit()


def test_being_killed_restores_the_terminal(terminal):
    terminal.shows("q quits")
    terminal.process.send_signal(signal.SIGTERM)
    assert terminal.is_restored_after_exit()


@pytest.mark.parametrize(
    ("flags", "said"), [([], "no sidecar is listening"), (["--interval=9999h"], "at most 3600s")]
)
def test_what_is_wrong_is_said_in_one_line(folder, flags, said):
    done = rankwatch("top", *flags)
    assert done.returncode and said in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_thousand_ranks_fit_a_small_screen_with_the_worst_on_top():
    def job(name, size):
        ranks = [{"placement": {"rank": n, "host": f"n{n // 8}"}, "state": "running"} for n in range(size)]
        ranks[5]["caused_wait_seconds"] = 3
        groups = [
            {
                "name": f"g{n}",
                "highest_sequence": 9,
                "lowest_sequence": 9 - (n == 40),
                "sequence_checked": True,
            }
            for n in range(50)
        ]
        return Job(name=name, run=name, state="running", world_size=size, ranks=ranks, groups=groups)

    incident = Incident(
        id="0123abcd", run="bad", job="bad", kind="absent", culprits=[777], summary="word " * 99
    )
    sample = Sample("n", [job("good", 8), job("bad", 1000)], [incident], {("bad", 777): 2.5})
    console = Console(file=io.StringIO(), width=80)
    console.print(Group(*screen(sample, 80, 22)))
    lines = console.file.getvalue().splitlines()
    firsts = [lines[n + 1].split() for n, line in enumerate(lines) if line.startswith(("incident ", "job "))]
    assert len(lines) == 22 and any("of 1,008 ranks" in line for line in lines)
    assert [row[:2] for row in firsts] == [
        ["0123abcd", "absent"],
        ["bad", "hung"],
        ["bad", "g40"],
        ["bad", "777"],
    ]
    assert firsts[-1][2:] == ["culprit", "n97", "2.5"]
    assert lines[lines.index(next(line for line in lines if " 777 " in line)) + 1].split()[:2] == ["bad", "5"]
