"""Makes a ring and starts its relay, out of the trainer's and the launcher's sight."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import rankwatch.proto
from rankwatch.hooks.process.hidden_children import HIDDEN_CHILDREN
from rankwatch.hooks.process.prctl import prctl
from rankwatch.proto import ring as layout
from rankwatch.proto.addresses import find_socket
from rankwatch.proto.ring import Ring

# The second fork keeps the relay out of the trainer's children; torchrun kills whole process groups,
# which the new session escapes.
_DETACH = (
    "import os, sys\n"
    "if pid := os.fork(): print(pid)\n"
    "else: os.dup2(2, 1); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)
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
    ring.words[layout.VERSION] = layout.LAYOUT_VERSION
    return ring, fd


def start_relay(ring_fd: int, signals_fd: int, unforwarded_fd: int) -> None:
    with contextlib.ExitStack() as stack:
        process_fd = -1
        with contextlib.suppress(AttributeError, OSError):  # needs Linux 5.3
            process_fd = os.pidfd_open(os.getpid())
            stack.callback(os.close, process_fd)
        fds = [ring_fd, signals_fd, unforwarded_fd, process_fd]
        search_path = [os.path.dirname(os.path.dirname(rankwatch.proto.__path__[0])), *sys.path]
        arguments = [",".join(map(str, fds)), str(find_socket()), ":".join(map(os.path.abspath, search_path))]
        stack.enter_context(_orphans_pass_by())
        detached = subprocess.run(
            [sys.executable, "-S", "-c", _DETACH, "-c", _RELAY, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            pass_fds=[fd for fd in fds if fd >= 0],
            start_new_session=True,
            timeout=_DETACH_SECONDS,
            check=True,
        )
    if os.getpid() == 1:
        HIDDEN_CHILDREN.add(int(detached.stdout))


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
