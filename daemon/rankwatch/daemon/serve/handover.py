"""Listens for the descriptors that relays hand over."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Iterator

from rankwatch.common.handover import Descriptors, handover_path
from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.relay.stream import RelayStream

log = logging.getLogger(__name__)


@contextlib.contextmanager
def taking_descriptors(sidecar: Sidecar) -> Iterator[None]:
    path, loop = handover_path(sidecar.settings.socket), asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        )
        try:
            if path.is_socket():  # stale, since we hold the lock of the main socket
                path.unlink()
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o666)
        except OSError as error:
            log.warning(
                "cannot listen on %s, so ranks that die with their relays look silent: %s", path, error
            )
        else:
            loop.add_reader(listener, _take, listener, sidecar)
            stack.callback(loop.remove_reader, listener)
        yield


def _take(listener: socket.socket, sidecar: Sidecar) -> None:
    with contextlib.suppress(BlockingIOError):
        instance, fds, flags, _ = socket.recv_fds(listener, MAX_NAME_CHARS, len(Descriptors._fields))
        whole = len(fds) >= len(Descriptors._fields) - 1 and not flags & socket.MSG_CTRUNC
        # The newest first, since a relay that has reconnected has left another behind.
        streams = (each for each in reversed(sidecar.sources) if isinstance(each, RelayStream))
        stream = next((each for each in streams if each.feed.instance.encode() == instance), None)
        if not (whole and stream and stream.take_descriptors(Descriptors(*fds))):
            for fd in fds:
                os.close(fd)
