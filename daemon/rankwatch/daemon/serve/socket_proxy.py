"""Accepts connections on the sidecar's socket, and passes them on to gRPC, which cannot say who calls.

Each is passed on from an address of its own, by which a handler finds its caller. No other process can
have that address meanwhile, so whoever connects to gRPC directly is unknown.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

from rankwatch.daemon.serve.callers import unix_caller
from rankwatch.daemon.sources.validation import MAX_RANKS
from rankwatch.history.owners import Caller

MAX_CONNECTIONS_PER_USER = 2 * MAX_RANKS

_SCHEME = "unix-abstract:"


class SocketProxy:
    def __init__(self) -> None:
        self._inner_name = _new_name()
        self.target = _SCHEME + self._inner_name
        self._callers: dict[str, Caller] = {}
        self._connections: set[asyncio.Task[None]] = set()

    def caller(self, peer: str) -> Caller | None:
        return self._callers.get(peer)

    @contextlib.asynccontextmanager
    async def listening(self, path: Path) -> AsyncIterator[None]:
        """Raises OSError."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(os.fspath(path))
            path.chmod(0o666)  # who may connect is for the folder's permissions to say
            server = await asyncio.get_running_loop().create_unix_server(
                self._accept, sock=listener, backlog=MAX_CONNECTIONS_PER_USER
            )
            try:
                yield
            finally:
                server.close()
                path.unlink(missing_ok=True)
                for connection in self._connections:
                    connection.cancel()

    def _accept(self) -> _End:
        outer = _End()
        connection = asyncio.create_task(self._pass_on(outer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        return outer

    async def _pass_on(self, outer: _End) -> None:
        name, loop = _new_name(), asyncio.get_running_loop()
        with (
            contextlib.closing(await outer.transport) as accepted,
            contextlib.suppress(OSError),
            contextlib.ExitStack() as stack,
        ):
            caller = await unix_caller(accepted.get_extra_info("socket"))
            if sum(each.uid == caller.uid for each in self._callers.values()) >= MAX_CONNECTIONS_PER_USER:
                return
            own = stack.enter_context(
                socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            )
            own.bind(f"\0{name}")
            self._callers[_SCHEME + name] = caller
            stack.callback(self._callers.pop, _SCHEME + name)
            own.connect(f"\0{self._inner_name}")
            # A copy, so that the address stays taken for as long as it is known.
            inward, inner = await loop.create_unix_connection(_End, sock=own.dup())
            stack.callback(inward.close)
            outer.forward_to(inward)
            inner.forward_to(accepted)
            await asyncio.wait([outer.lost, inner.lost], return_when=asyncio.FIRST_COMPLETED)


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, and holds that up while its own side does not read."""

    _other: asyncio.Transport

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.transport: asyncio.Future[asyncio.Transport] = loop.create_future()
        self.lost: asyncio.Future[None] = loop.create_future()
        self._early: list[bytes] | None = []

    def forward_to(self, other: asyncio.Transport) -> None:
        self._other, early, self._early = other, self._early or [], None
        self.transport.result().resume_reading()
        other.write(b"".join(early))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.transport.cancelled():
            transport.close()
        else:
            self.transport.set_result(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        if self._early is not None:
            self._early.append(data)
            self.transport.result().pause_reading()
        elif not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set_result(None)


def _new_name() -> str:
    return f"rankwatch-{secrets.token_hex(12)}"
