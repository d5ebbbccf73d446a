"""Asks the kernel who is at the other end of a local connection."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import re
import socket
import struct
import sys
from pathlib import Path

from rankwatch.daemon.serve.socket_cgroups import Address, fellow_processes
from rankwatch.history.owners import Caller, user_name

_CREDENTIALS = struct.Struct("=iII")
# A directory service that is down must not keep a job from being watched.
_NAME_SECONDS = 1.0


async def unix_caller(connection: socket.socket) -> Caller:
    pid, uid, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    if not _shares_our_pid_namespace(pid):
        return Caller(uid=uid, is_contained=True)
    user = ""
    with contextlib.suppress(asyncio.TimeoutError):
        user = await asyncio.wait_for(asyncio.to_thread(user_name, uid), _NAME_SECONDS)
    return Caller(uid=uid, user=user, sees_all=_is_privileged(uid))


def loopback_caller(client: Address, server: Address) -> Caller | None:
    """None for a container on the host's network, whose user id proves nothing. It belongs on a thread."""
    # In this order: a socket that is closed in between has no owner any more.
    fellows, uid = fellow_processes(client, server), _owner_of(client, server)
    if uid is None or (fellows is not None and not any(map(_shares_our_pid_namespace, fellows))):
        return None
    return Caller(uid=uid, sees_all=_is_privileged(uid))


def _owner_of(client: Address, server: Address) -> int | None:
    for table, size in (("tcp", 4), ("tcp6", 16)):
        ends = [_as_listed(client, size), _as_listed(server, size)]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for fields in map(str.split, rows):
                # A socket that its process has closed has no inode, and is listed as root's.
                if fields[1:3] == ends and fields[9] != "0":
                    return int(fields[7])
    return None


def _is_privileged(uid: int) -> bool:
    return uid in (0, os.geteuid())


def _shares_our_pid_namespace(pid: int) -> bool:
    """The kernel gives 0 for a process outside it, and one pid more for each namespace nested within it."""
    depth = _depth(pid) if pid else 0
    return depth > 0 and depth == _depth(os.getpid())


def _depth(pid: int) -> int:
    """0 if not known. A pidfd, from Linux 5.5, also tells of a process that /proc hides from this user."""
    with contextlib.suppress(AttributeError, OSError), open(os.pidfd_open(pid), "rb", 0) as process:
        if depth := _pids_listed(f"/proc/self/fdinfo/{process.fileno()}"):
            return depth
    with contextlib.suppress(OSError):
        return _pids_listed(f"/proc/{pid}/status")
    return 0


def _pids_listed(path: str) -> int:
    found = re.search(rb"^NSpid:((?:\t[1-9]\d*)+)$", Path(path).read_bytes(), re.MULTILINE)
    return len(found[1].split()) if found else 0


def _as_listed(address: Address, size: int) -> str:
    """In words of the machine's byte order. An IPv6 socket lists an IPv4 address in its mapped form."""
    packed = ipaddress.ip_address(address[0]).packed
    packed = packed if len(packed) >= size else bytes(10) + b"\xff\xff" + packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"
