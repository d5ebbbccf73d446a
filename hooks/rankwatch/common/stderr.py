"""Writes to a job's standard error, which may be closed, full, unread or without a reader."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from rankwatch.common.unpatched import unpatched

select = unpatched("select")


def write(text: str, patience: float) -> None:
    """Gives up once there has been no room for `patience` seconds.

    It bypasses `sys.stderr`, where text that cannot be written would turn the exit code into 120.
    """
    stream = sys.__stderr__
    if stream is None:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        _write(stream.fileno(), text.encode(stream.encoding, "replace"), patience)
    except BrokenPipeError:
        signal.sigtimedwait([signal.SIGPIPE], 0)  # the job may have restored its default, which kills
    except (OSError, ValueError):
        pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _write(fd: int, data: bytes, patience: float) -> None:
    room = select.poll()
    room.register(fd, select.POLLOUT)
    while data and room.poll(1000 * patience):
        data = data[os.write(fd, data[: select.PIPE_BUF]) :]


def fill_closed_streams() -> contextlib.ExitStack:
    """Until the result is closed, no new file can get the number of a closed stream, and so its writes."""
    stack = contextlib.ExitStack()
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        stack.callback(os.close, fd)
    os.close(fd)
    return stack
