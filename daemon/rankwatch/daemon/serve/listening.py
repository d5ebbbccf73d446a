"""Claims the sidecar's socket and port, or says in one line why it cannot."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from rankwatch.common.addresses import DEFAULT_HTTP, socket_problem, user_socket
from rankwatch.daemon.settings import AUTO, SocketTaken, StartupError, split_address


@contextlib.contextmanager
def claim_socket(path: Path) -> Iterator[None]:
    """Hold the right to listen at `path`. gRPC itself would replace a live sidecar's socket."""
    if problem := socket_problem(path):
        raise StartupError(problem)
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700 if path == user_socket() else 0o755)
            # Never deleted: two sidecars could then each lock a file of this name.
            lock = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_stale(path)
        except BlockingIOError:
            raise SocketTaken(f"a sidecar is already listening on {path}") from None
        except OSError as error:
            raise StartupError(f"cannot listen on {path}: {error.strerror}") from error
        yield


def _remove_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise StartupError(f"cannot listen on {path}: it exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1.0)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise SocketTaken(f"something is already listening on {path}")
    path.unlink()


def bind_port(address: str) -> socket.socket:
    if address == AUTO:
        with contextlib.suppress(StartupError):
            return bind_port(DEFAULT_HTTP)
        return bind_port("127.0.0.1:0")
    host, port = split_address(address)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise StartupError(f"cannot listen on {address}: {reason}") from error
