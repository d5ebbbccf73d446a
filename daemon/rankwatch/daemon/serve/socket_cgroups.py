"""Finds the processes that may have made a TCP connection, without any right to look into them."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct
from pathlib import Path

CGROUP_ROOT = "/sys/fs/cgroup"
_MAX_CGROUPS = 256

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _CGROUP_ID = 4, 20, 1, 21
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_ANSWER_BYTES = 72
_ALL = 2**32 - 1

Address = tuple[str, int]


def fellow_processes(client: Address, server: Address) -> list[int] | None:
    """Those in the cgroup of the client's socket. None where the kernel does not say, as before Linux 5.8."""
    with contextlib.suppress(OSError, StopIteration):
        if cgroup := _cgroup_id(client, server):
            return list(map(int, (_folder_of(cgroup) / "cgroup.procs").read_text().split()))
    return None


def _cgroup_id(client: Address, server: Address) -> int:
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, each[0]) for each in (client, server))
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL)
    request += struct.pack("!HH16s16sIII", client[1], server[1], *hosts, 0, _ALL, _ALL)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + request)
        answer = kernel.recv(8_192, socket.MSG_DONTWAIT)
    at = _HEADER.size + _ANSWER_BYTES
    while _HEADER.unpack_from(answer)[1] == _SOCK_DIAG_BY_FAMILY and at < len(answer):
        length, kind = _ATTRIBUTE.unpack_from(answer, at)
        if kind == _CGROUP_ID:
            return int(struct.unpack_from("=Q", answer, at + _ATTRIBUTE.size)[0])
        at += (length + 3) & ~3
    return 0


@functools.lru_cache(_MAX_CGROUPS)
def _folder_of(cgroup: int) -> Path:
    """Its id is the inode of its folder. Raises StopIteration."""
    hybrid = Path(CGROUP_ROOT, "unified")
    folders = (folder for folder, _, _ in os.walk(hybrid if hybrid.is_dir() else CGROUP_ROOT))
    return next(
        Path(each) for each in folders if _inode(each) == cgroup and Path(each, "cgroup.controllers").exists()
    )


def _inode(folder: str) -> int:
    with contextlib.suppress(FileNotFoundError):  # it has gone meanwhile
        return os.stat(folder).st_ino
    return 0
