"""Makes a ring and starts its relay, out of the trainer's and the launcher's sight."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile

import rankwatch.proto
from rankwatch.proto import ring as layout
from rankwatch.proto.addresses import find_socket
from rankwatch.proto.ring import Ring

# The second fork keeps the relay out of the trainer's children; torchrun kills whole process groups,
# which the new session escapes.
_DETACH = "import os, sys; os.fork() or os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
# The relay starts in / so that no file of the user's can shadow a module. It still finds rankwatch
# and its dependencies where the trainer had to extend sys.path for them.
_RELAY = (
    "import sys; sys.path += sys.argv.pop().split(':'); from rankwatch.client.relay.main import main; main()"
)
_DETACH_SECONDS = 30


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


def start_relay(ring_fd: int, signals_fd: int) -> None:
    process_fd = -1
    with contextlib.suppress(AttributeError, OSError):  # needs Linux 5.3
        process_fd = os.pidfd_open(os.getpid())
    fds = [ring_fd, signals_fd, process_fd]
    search_path = [os.path.dirname(os.path.dirname(rankwatch.proto.__path__[0])), *sys.path]
    arguments = [*map(str, fds), str(find_socket()), ":".join(map(os.path.abspath, search_path))]
    try:
        subprocess.run(
            [sys.executable, "-S", "-c", _DETACH, "-c", _RELAY, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            pass_fds=[fd for fd in fds if fd >= 0],
            start_new_session=True,
            timeout=_DETACH_SECONDS,
            check=True,
        )
    finally:
        if process_fd >= 0:
            os.close(process_fd)
