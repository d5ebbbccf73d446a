"""The command that `rankwatch run` watches: its signals, its exit code and its forced end."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

# How long an aborted job has between SIGTERM and SIGKILL.
GRACE_SECONDS = 10.0

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# A scheduler signals a job's processes one after another.
_SWEEP_SECONDS = 0.05


class Child:
    """It stays in our process group, so that it keeps the terminal and dies with a kill of the group."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | None
    ) -> None:
        self.was_signalled = False
        self._process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, close_fds=False
        )

    def wait(self) -> int:
        """The exit code as a shell gives it."""
        with self._passing_signals_on():
            status = self._process.wait()
        return 128 - status if status < 0 else status

    def abort(self) -> None:
        """End it and all that it started. torchrun's workers have sessions of their own."""
        family = []
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            family = [root, *root.children(recursive=True)]
        _signal_all(family, signal.SIGTERM)
        _signal_all(family, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(map(_is_alive, family)):
            time.sleep(0.05)
        _signal_all(family, signal.SIGKILL)

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        witness = _Witness()

        def pass_on(number: int, _frame: object) -> None:
            self.was_signalled = self.was_signalled or number not in (signal.SIGUSR1, signal.SIGUSR2)
            # A second Ctrl-C or SIGTERM would cut short the launcher's own clean-up.
            if not witness.also_got(number) and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process.pid, number)

        wanted = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, pass_on) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            witness.close()


class _Witness:
    """A bystander in our process group. A signal that is pending there has reached the child too."""

    def __init__(self) -> None:
        self._pid = self._lifeline = 0
        self._start()

    def also_got(self, number: int) -> bool:
        time.sleep(_SWEEP_SECONDS)
        with contextlib.suppress(OSError, StopIteration):
            lines = Path(f"/proc/{self._pid}/status").read_text().splitlines()
            if (
                next(int(line.split()[1], 16) for line in lines if line.startswith("ShdPnd")) >> (number - 1)
                & 1
            ):
                self.close()
                self._start()
                return True
        return False

    def close(self) -> None:
        if self._pid:
            pid, self._pid = self._pid, 0
            os.close(self._lifeline)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _start(self) -> None:
        with contextlib.suppress(OSError):
            far_end, self._lifeline = os.pipe()
            try:
                self._pid = os.posix_spawn(
                    sys.executable,
                    [sys.executable, "-S", "-c", "import os; os.read(0, 1)"],
                    os.environ,
                    file_actions=[(os.POSIX_SPAWN_DUP2, far_end, 0)],
                    setsigmask=_PASSED_ON,
                )
            finally:
                os.close(far_end)


def _signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
