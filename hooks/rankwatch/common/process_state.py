"""Reads how a trainer has fared from the descriptors that it gave its relay. Standard library only."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct

from rankwatch.common.unpatched import unpatched

select = unpatched("select")

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

# The pipe carries signal numbers as bytes, and this text from faulthandler for an unhandled SIGTERM.
_STOP_MARKS = (*(bytes([number]) for number in STOP_SIGNALS), b"Stack (", b"<no Python frame>")
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 on
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("=Q52xi")


def is_readable(seconds: float | None, *fds: int) -> bool:
    """Any of them, within that time. A pidfd is once its process has ended."""
    # poll, not select: a trainer's descriptors can be past select's limit of 1024.
    news = select.poll()
    for fd in fds:
        if fd >= 0:
            news.register(fd, select.POLLIN)
    return bool(news.poll(None if seconds is None else 1000 * seconds))


def tells_of_a_stop(signal_pipe_data: bytes) -> bool:
    return any(mark in signal_pipe_data for mark in _STOP_MARKS)


def exit_status(pidfd: int) -> int | None:
    """The exit code, or minus the signal. Known only once the process has been reaped."""
    with contextlib.suppress(OSError, ValueError):
        known, status = _PIDFD_INFO.unpack(
            fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        )
        if known & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
