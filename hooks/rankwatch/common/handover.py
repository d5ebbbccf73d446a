"""A relay gives the sidecar copies of its descriptors, since a container's end kills relay and trainer alike.

gRPC cannot carry descriptors, so they go in one datagram, with the rank's instance, to a second socket.
"""

from __future__ import annotations

import array
import contextlib
import socket
from pathlib import Path
from typing import NamedTuple


class Descriptors(NamedTuple):
    ring: int
    signals: int
    unforwarded_signals: int  # those that the trainer has yet to copy into `signals`
    process: int = -1  # a pidfd, which needs Linux 5.3


def handover_path(sidecar_socket: Path) -> Path:
    return Path(f"{sidecar_socket}.fd")


def hand_over(sidecar_socket: Path, instance: str, descriptors: Descriptors) -> bool:
    """False if it is worth another try."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", (fd for fd in descriptors if fd >= 0))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        try:
            sender.sendmsg(
                [instance.encode()], [rights], socket.MSG_DONTWAIT, str(handover_path(sidecar_socket))
            )
        except BlockingIOError:
            return False
    return True
