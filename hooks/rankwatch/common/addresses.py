"""Where a sidecar listens and keeps its state when nobody says otherwise."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from urllib.parse import quote

DEFAULT_HTTP = "127.0.0.1:19400"
HOST_SOCKET = Path("/run/rankwatch/sidecar.sock")
MAX_SOCKET_PATH_BYTES = 107


def host_name() -> str:
    """For people and schedulers. Slurm refuses a list of nodes that has any other name than its own."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def user_socket() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR: schedulers set those per job, and a host's jobs should meet.
    return Path(f"/tmp/rankwatch-{os.getuid()}/sidecar.sock")


def find_socket() -> Path:
    """RANKWATCH_SOCKET, else the host's socket if an administrator set one up, else the user's."""
    if named := os.environ.get("RANKWATCH_SOCKET"):
        return Path(named).absolute()
    return HOST_SOCKET if HOST_SOCKET.parent.is_dir() else user_socket()


def socket_problem(path: Path) -> str | None:
    """Why this path must not be used as a socket, if there is a reason."""
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        return f"the socket path {path} is longer than the {MAX_SOCKET_PATH_BYTES} bytes that Linux allows"
    # Anyone can make a folder in /tmp, and would then be sent this user's stacks.
    if path == user_socket() and path.parent.exists() and path.parent.lstat().st_uid != os.getuid():
        return f"{path.parent} belongs to another user; set RANKWATCH_SOCKET to a path of your own"
    return None


def grpc_target(path: Path) -> str:
    return f"unix:{quote(os.fsencode(path.absolute()))}"


def default_state_dir() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    # One folder for each host, because homes are often shared and SQLite must not be.
    return Path(home) / "rankwatch" / socket.gethostname()
