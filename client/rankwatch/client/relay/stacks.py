"""The two sources of a trainer's Python stacks: py-spy, and the hooks' own thread."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from typing import Any

from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

_PY_SPY_SECONDS = 3.0
_PY_SPY_TRIES = 3  # a stack that changes while it is read gives an error
_HOOKS_THREAD_FILE = "/rankwatch/hooks/process/threads.py"

Threads = list[dict[str, Any]]

_asking = threading.Lock()


class NoStacks(Exception):
    pass


class Denied(NoStacks):
    pass


def ask_trainer(ring: Ring) -> int:
    """Returns the number of the request."""
    with _asking:
        ring.words[layout.STACKS_WANTED] += 1
        return ring.words[layout.STACKS_WANTED]


def trainers_answer(ring: Ring, request: int, patience: float) -> dict[str, Any]:
    """Empty unless the process runs and the GIL is to be had."""
    deadline = time.monotonic() + patience
    while ring.words[layout.STACKS_GIVEN] < request:
        if time.monotonic() > deadline:
            return {}
        time.sleep(0.02)
    with contextlib.suppress(ValueError):  # cut off at the slot's size
        return dict(json.loads(ring.stacks.read()))
    return {}


def jobs_threads(threads: Threads, pid: int) -> Threads:
    """Less the hooks' own, and with the main thread first."""
    for thread in threads:
        if thread.get("os_thread_id") == pid and not thread.get("thread_name"):  # as under gevent
            thread["thread_name"] = "MainThread"
    theirs = [thread for thread in threads if not _is_ours(thread)]
    return sorted(theirs, key=lambda thread: thread.get("thread_name") != "MainThread")


def _is_ours(thread: dict[str, Any]) -> bool:
    return any(frame["filename"].endswith(_HOOKS_THREAD_FILE) for frame in thread["frames"][-1:])


def find_py_spy() -> str | None:
    """RANKWATCH_PY_SPY, else the one installed with rankwatch, else one on the PATH."""
    if named := os.environ.get("RANKWATCH_PY_SPY"):
        return named
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def py_spy_stacks(pid: int) -> Threads:
    if not (program := find_py_spy()):
        raise NoStacks("py-spy is not installed")
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    for _ in range(_PY_SPY_TRIES):
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PY_SPY_SECONDS, check=False)
            if done.returncode == 0:
                return list(json.loads(done.stdout.decode(errors="replace")))
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise NoStacks(f"py-spy failed: {error}") from error
        complaint = done.stderr.decode(errors="replace").strip()
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            raise Denied("ptrace is denied, by kernel.yama.ptrace_scope or the container's security profile")
    raise NoStacks(f"py-spy failed: {complaint.partition(chr(10))[0]}")
