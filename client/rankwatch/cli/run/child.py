"""The command that `rankwatch run` watches: its signals, its exit code and its forced end."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from rankwatch.common.process_state import STOP_SIGNALS

# How long an aborted job has between SIGTERM and SIGKILL.
GRACE_SECONDS = 10.0

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# For each signal's number that it is sent, says whether that signal has come or comes within 50 ms: a
# scheduler signals a job's processes one after another.
_WITNESS = (
    "import os, _signal\n"
    "while number := os.read(0, 1): os.write(0, b'y' if _signal.sigtimedwait(number, 0.05) else b'n')"
)
_WITNESS_SECONDS = 2.0


class Child:
    """It stays in our process group, so that it keeps the terminal and dies with a kill of the group.

    From its start until `close`, this thread and those that it starts block all signals, which `wait` takes.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | None
    ) -> None:
        self.was_signalled = False
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
        # Where it is ignored, the kernel keeps no exit code.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def as_our_caller_had_them() -> None:
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdout=output,
                stderr=output,
                close_fds=False,
                preexec_fn=as_our_caller_had_them,
            )
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            raise
        self._witness = _Witness()  # not before, or it could get a signal that the command has missed

    def wait(self) -> int:
        """Passes signals on meanwhile. Gives the exit code as a shell does."""
        suspended_by = None
        while self._reap() is None:
            info = signal.sigwaitinfo(_CATCHABLE)
            if _is_for_the_job(info):
                self._pass_on(info.si_signo)
                if info.si_signo in (*_SUSPENDING, signal.SIGCONT):
                    suspended_by = info.si_signo if info.si_signo in _SUSPENDING else None
            # A shell that has suspended the job waits for us to stop, which is right only if the command has.
            if suspended_by and self._is_stopped():
                suspended_by = None
                signal.raise_signal(signal.SIGSTOP)
        status = self._process.returncode
        return 128 - status if status < 0 else status

    def close(self) -> None:
        """Signals that came after the command's end are dropped, so that its exit code stands."""
        self._witness.close()
        while signal.sigtimedwait(_CATCHABLE, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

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

    def _reap(self) -> int | None:
        """Every child, since as PID 1 of a container we inherit its orphans."""
        while self._process.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(ended[1])
        return self._process.returncode

    def _pass_on(self, number: int) -> None:
        if number in (*STOP_SIGNALS, signal.SIGQUIT) and signal.getsignal(number) != signal.SIG_IGN:
            self.was_signalled = True
        # A second Ctrl-C or SIGTERM would cut short the launcher's own clean-up.
        if not self._witness.also_got(number):
            with contextlib.suppress(PermissionError):  # it has changed its user
                os.kill(self._process.pid, number)

    def _is_stopped(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False


def _is_for_the_job(info: signal.struct_siginfo) -> bool:
    """Not the kernel's news of our own children, nor of our own failed writes."""
    from_the_kernel = info.si_code > 0
    return not from_the_kernel if info.si_signo == signal.SIGCHLD else info.si_pid != os.getpid()


class _Witness:
    """An idle process in our process group. A signal that it gets has reached the child too."""

    def __init__(self) -> None:
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(_WITNESS_SECONDS)
        with far_end, contextlib.suppress(OSError):
            os.posix_spawn(
                sys.executable,
                [sys.executable, "-S", "-c", _WITNESS],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, far_end.fileno(), 0),
                    (os.POSIX_SPAWN_CLOSE, 1),
                    (os.POSIX_SPAWN_CLOSE, 2),
                ],
            )

    def also_got(self, number: int) -> bool:
        try:
            self._socket.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._socket.recv(1) == b"y"
        except OSError:
            self.close()  # a late answer would be taken for the next signal's
            return False

    def close(self) -> None:
        self._socket.close()


def _signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
