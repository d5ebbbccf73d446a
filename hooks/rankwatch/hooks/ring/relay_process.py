"""Makes a ring and starts its relay, out of the trainer's and the launcher's sight."""

from __future__ import annotations

import contextlib
import ctypes
import os
import posix
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import rankwatch.proto
from rankwatch.common.addresses import find_socket
from rankwatch.common.process_state import is_readable
from rankwatch.hooks.process.hidden_children import HIDDEN_CHILDREN
from rankwatch.hooks.process.prctl import prctl
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

# The fork keeps the relay out of the trainer's children; torchrun kills whole process groups, which the new
# session escapes. Only the given range of descriptors is kept, or it would hold the job's sockets open.
_DETACH = """
import posix, sys
if pid := posix.fork():
    posix.write(1, b"%d" % pid)
    posix._exit(0)
posix.setsid()
posix.chdir("/")
posix.dup2(2, 1)
kept = range(int(sys.argv[1]), int(sys.argv[2]))
for fd in map(int, posix.listdir("/proc/self/fd")):
    if fd > 2 and fd not in kept:
        posix.closerange(fd, fd + 1)
posix.execv(sys.executable, [sys.executable, *sys.argv[3:]])
"""
# The relay starts in / so that no file of the user's can shadow a module. It still finds rankwatch
# and its dependencies where the trainer had to extend sys.path for them.
_RELAY = (
    "import sys; sys.path += sys.argv.pop().split(':'); from rankwatch.client.relay.main import main; main()"
)
_DETACH_SECONDS = 30
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def make_ring() -> tuple[Ring, int]:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("rankwatch-ring")
        os.ftruncate(fd, layout.RING_BYTES)
    else:  # a Python built against an old C library
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
        with tempfile.NamedTemporaryFile(prefix="rankwatch-ring", dir=folder) as file:
            # Reserved now, because writing to a mapping that has no room left raises SIGBUS.
            os.posix_fallocate(file.fileno(), 0, layout.RING_BYTES)
            fd = os.dup(file.fileno())
    ring = Ring(fd)
    ring.words[layout.WRITTEN_BY] = layout.RELEASE_MARK
    return ring, fd


def start_relay(ring_fd: int, signals_fd: int, unforwarded_fd: int) -> None:
    if getattr(sys, "frozen", False):
        raise RuntimeError("sys.executable is a frozen program, which would start the job again")
    with contextlib.ExitStack() as stack:
        fds = [ring_fd, signals_fd, unforwarded_fd]
        with contextlib.suppress(AttributeError, OSError):  # needs Linux 5.3
            fds.append(os.pidfd_open(os.getpid()))
            stack.callback(os.close, fds[-1])
        with _orphans_pass_by():
            relay_pid = _detach(fds)
    if os.getpid() == 1:
        HIDDEN_CHILDREN.add(relay_pid)


def _detach(fds: list[int]) -> int:
    """Returns the relay's pid.

    Not by `subprocess`, which waits for as long as another thread's fork holds its pipe, and under gevent
    forks the whole trainer. libfabric aborts at a fork, and OpenBLAS can hang in one.
    """
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as answer, open(writer, "wb", buffering=0) as question:
        first = max(*fds, reader, writer) + 1
        copies = range(first, first + len(fds))
        actions: list[tuple[Any, ...]] = [
            *((os.POSIX_SPAWN_DUP2, *pair) for pair in zip([writer, *fds], [1, *copies], strict=True)),
            *((os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 2)),
        ]
        search_path = [os.path.dirname(os.path.dirname(rankwatch.proto.__path__[0])), *sys.path]
        command = [sys.executable, "-S", "-c", _DETACH, str(copies.start), str(copies.stop), "-c", _RELAY]
        command += ",".join(map(str, copies)), str(find_socket()), ":".join(map(os.path.abspath, search_path))
        environment = {name: value for name, value in os.environ.items() if name and "=" not in name}
        child = posix.posix_spawn(sys.executable, command, environment, file_actions=actions, setpgroup=0)
        question.close()
        if not is_readable(_DETACH_SECONDS, reader):
            raise TimeoutError("the relay does not start")
        relay_pid = answer.read(32)
    with contextlib.suppress(ChildProcessError):  # the job ignores SIGCHLD, or has reaped it
        posix.waitpid(child, 0)
    if not relay_pid:
        raise RuntimeError(f"{sys.executable} does not start the relay")
    return int(relay_pid)


@contextlib.contextmanager
def _orphans_pass_by() -> Iterator[None]:
    """A subreaper would get the relay back as its child."""
    is_subreaper = ctypes.c_int(0)
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    if is_subreaper:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    try:
        yield
    finally:
        if is_subreaper:
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
