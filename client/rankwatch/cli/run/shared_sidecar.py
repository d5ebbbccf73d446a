"""Starts a sidecar for `rankwatch run`. It is detached and shared, so that no job's end blinds another."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rankwatch.common.addresses import socket_problem
from rankwatch.daemon.settings import SocketTaken

LOG_NAME = "sidecar.log"
MAX_LOG_BYTES = 1024 * 1024
IDLE_SECONDS = 10

_START_SECONDS = 20.0
# These describe one job, and the sidecar will serve others too.
_JOB_VARIABLES = ("RANKWATCH_STALL_AFTER", "RANKWATCH_IDLE_AFTER", "RANKWATCH_REPORT_DIR")


def is_listening(path: Path) -> bool:
    """True for a frozen sidecar too, whose socket cannot be taken over."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True
        except OSError:
            return False
    return True


def ensure_sidecar(path: Path, state_dir: Path, flags: Sequence[str]) -> str | None:
    """Return once one is listening, or with the reason why none is."""
    if problem := socket_problem(path):
        return problem
    if is_listening(path):
        return None
    try:
        log = _open_log(state_dir)
    except OSError:  # the sidecar then says what is wrong with the folder
        log = os.open(os.devnull, os.O_WRONLY)
    command = [sys.executable, "-m", "rankwatch.cli", "daemon", f"--exit-when-idle={IDLE_SECONDS}s"]
    command += [f"--socket={path}", f"--state-dir={state_dir}", *flags]
    try:
        sidecar = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES},
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot start a sidecar: {error.strerror}"
    finally:
        os.close(log)
    deadline = time.monotonic() + _START_SECONDS
    while not is_listening(path):
        if sidecar.poll() not in (None, SocketTaken.EXIT_CODE):
            return _last_words(state_dir / LOG_NAME)
        if time.monotonic() > deadline:
            return f"the sidecar has not started yet; see {state_dir / LOG_NAME}"
        time.sleep(0.02)
    return None


def _open_log(state_dir: Path) -> int:
    state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    log = state_dir / LOG_NAME
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.replace(f"{log}.1")
    return os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _last_words(log: Path) -> str:
    try:
        return log.read_text(errors="replace").splitlines()[-1].removeprefix("rankwatch: ")
    except (OSError, IndexError):
        return "the sidecar exited as it started"
