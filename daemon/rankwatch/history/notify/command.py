"""Runs the user's command, with a notice on its standard input."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import IO

from rankwatch.history.notify.delivery import NotDelivered
from rankwatch.history.notify.notice import Notice

DEADLINE_SECONDS = 30.0
# They may hold secrets, so no process that we start gets them.
NOTIFY_VARIABLES = ("RANKWATCH_WEBHOOK", "RANKWATCH_ON_INCIDENT")

# The exit code comes as output, since `rankwatch run` reaps all its children on another thread.
_SCRIPT = '(exec /bin/sh -c "$1" >&2); echo $?'
_CANNOT_RUN = 126, 127


class Command:
    name = "the --on-incident command"

    def __init__(self, command: str) -> None:
        self._command = command
        self._pid: int | None = None

    def send(self, notice: Notice) -> None:
        try:
            code = self._run(notice.body())
        except TimeoutError:
            # It may have done half of its work.
            raise NotDelivered(f"it was killed after {DEADLINE_SECONDS:g} s", may_pass=False) from None
        except OSError as error:
            raise NotDelivered(f"it cannot be started: {error.strerror}") from None
        if code is None:
            raise NotDelivered("it was killed", may_pass=False)
        if code:
            raise NotDelivered(f"it exited with code {code}", may_pass=code not in _CANNOT_RUN)

    def cancel(self) -> None:
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)

    def _run(self, body: bytes) -> int | None:
        near_end, far_end = socket.socketpair()
        # A file in memory: a command that does not read cannot block us, and a full disk does not matter.
        with near_end, far_end, open(os.memfd_create("notice"), "w+b") as notice:
            notice.write(body)
            notice.seek(0)
            pid = self._pid = self._start(notice, far_end)
            far_end.close()
            near_end.settimeout(DEADLINE_SECONDS)
            try:
                answer = near_end.recv(16)
            except TimeoutError:
                self.cancel()
                raise
            finally:
                self._pid = None
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)
        return int(answer) if answer else None

    def _start(self, stdin: IO[bytes], stdout: socket.socket) -> int:
        """Not `subprocess`, which would pass on the signals that this thread blocks."""
        return os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _SCRIPT, "rankwatch", self._command],
            {name: value for name, value in os.environ.items() if name not in NOTIFY_VARIABLES},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, stdin.fileno(), 0),
                (os.POSIX_SPAWN_DUP2, stdout.fileno(), 1),
            ],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGCHLD),
        )
