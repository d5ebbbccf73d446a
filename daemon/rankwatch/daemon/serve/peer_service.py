"""The lead's port. It uses sockets directly, since asyncio's TLS takes 256 KiB for each connection."""

from __future__ import annotations

import asyncio
import logging
import select
import socket
import ssl
import time
from collections.abc import Callable

from rankwatch.common.limits import MAX_MESSAGE_BYTES
from rankwatch.daemon.cluster import wire
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.leadership import NotLedHere
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.validation import OtherRelease, Refusal, within
from rankwatch.proto.release import RELEASE, mismatch
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_CONNECTIONS = 40_000
MAX_INTRODUCTION_BYTES = 16 * 1024

# The sidecar must answer in between, however many hosts are waiting to be heard.
_ACCEPTED_AT_ONCE, _READ_AT_ONCE = 8, 32
_BEHIND_SECONDS = 1.0
_READ_BYTES = 64 * 1024
_INTRODUCTION_SECONDS = 30.0
# A socket that is closed with unread data is reset, which can lose what was last sent on it.
_LINGER_SECONDS = 10.0
_NOT_NOW = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError

log = logging.getLogger(__name__)


class PeerServer:
    def __init__(self, sidecar: Sidecar, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._sidecar, self._listener, self._tls = sidecar, listener, tls
        self._connections: dict[int, _Connection] = {}  # by descriptor
        self._loop, self._poll = asyncio.get_running_loop(), select.epoll()
        self._behind_since: float | None = None
        self._loop.add_reader(self._poll, self._read)
        listener.listen(MAX_CONNECTIONS)
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for connection in list(self._connections.values()):
            connection.close()
        self._loop.remove_reader(self._poll)
        self._poll.close()

    def _forget(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        del self._connections[descriptor]

    def _read(self) -> None:
        ready, now = self._poll.poll(0, _READ_AT_ONCE), time.monotonic()
        self._behind_since = (self._behind_since or now) if len(ready) == _READ_AT_ONCE else None
        if self._behind_since and now - self._behind_since > _BEHIND_SECONDS:
            self._sidecar.was_paused(now)  # so hosts that seem silent may only be waiting for their turn
        for descriptor, _ in ready:
            if connection := self._connections.get(descriptor):
                connection.read()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(_ACCEPTED_AT_ONCE):
                within(len(self._connections) + 1, MAX_CONNECTIONS, "connections")
                self._begin(self._listener.accept()[0])
        except BlockingIOError:
            pass
        except (OSError, Refusal):  # out of descriptors, or the like
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.5, self._listen)

    def _begin(self, own: socket.socket) -> None:
        try:
            own.setblocking(False)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._tls:  # the first reads then make the handshake
                own = self._tls.wrap_socket(own, server_side=True, do_handshake_on_connect=False)
            self._poll.register(own, select.EPOLLIN)
            self._connections[own.fileno()] = _Connection(self._sidecar, own, self._forget)
        except OSError:  # it has gone already
            own.close()


class _Connection:
    def __init__(self, sidecar: Sidecar, own: socket.socket, forget: Callable[[int], None]) -> None:
        self._sidecar, self._socket, self._forget = sidecar, own, forget
        self._loop = asyncio.get_running_loop()
        self._received, self._unsent = bytearray(), bytearray()
        self._grpc_answer = b""
        self._stream: tuple[LedJob, Host] | None = None
        self._is_greeted = self._is_refused = self._is_woken = self._awaits_room = False
        self._deadline: asyncio.Handle | None = self._loop.call_later(_INTRODUCTION_SECONDS, self.close)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._forget(self._socket.fileno())
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._end_stream()

    def _end_stream(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._stream:
            self._stream[1].connected = False
        self._stream, self._deadline, self._received = None, None, bytearray()

    def read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except _NOT_NOW:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        elif self._is_refused:
            self._send(self._grpc_answer if b"/Summarize" in data else b"")
        else:
            self._received += data
            try:
                self._take_messages()
            except Refusal as refusal:
                self._refuse(refusal)
            except Exception:
                log.exception("a peer's message could not be taken; please report this")
                self.close()

    def _take_messages(self) -> None:
        received = self._received
        if not self._is_greeted:
            if received.startswith(b"PRI * HTTP/2"):
                self._answer_grpc(why := mismatch(lead=RELEASE, host=""))
                raise OtherRelease(why)
            if len(received) < len(wire.GREETING):
                return
            self._is_greeted = True
            self._send(wire.GREETING)
            if (release := wire.release_in(_taken(received, 0, len(wire.GREETING)))) != RELEASE:
                raise OtherRelease(mismatch(lead=RELEASE, host=release))
        while len(received) >= wire.LENGTH_BYTES and self._socket.fileno() >= 0:
            length = int.from_bytes(received[: wire.LENGTH_BYTES], "big")
            within(
                length, MAX_MESSAGE_BYTES if self._stream else MAX_INTRODUCTION_BYTES, "bytes in a message"
            )
            if len(received) < wire.LENGTH_BYTES + length:
                return
            self._take(_taken(received, wire.LENGTH_BYTES, length), time.monotonic())
            self._give_orders()

    def _take(self, data: bytes, now: float) -> None:
        if self._stream is None:
            self._stream = self._sidecar.leadership.admit(wire.parsed(peer.Introduction, data), now)
            self._stream[1].wake = self._wake
            if self._deadline:
                self._deadline.cancel()
        elif self._stream[1].connected:
            self._sidecar.take_summary(*self._stream, wire.parsed(peer.Summary, data), now)

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon(self._give_orders)

    def _give_orders(self) -> None:
        """None while earlier ones are unsent, so that a host which does not read costs nothing."""
        self._is_woken = False
        if self._stream and not self._stream[1].connected:  # it has come back on another stream
            self.close()
        if self._stream and not self._unsent:
            orders = self._sidecar.orders(*self._stream, time.monotonic())
            self._send(wire.framed(orders) if orders else b"")

    def _send(self, data: bytes = b"") -> None:
        self._unsent += data
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except _NOT_NOW:
            self._awaits_room = True
            self._loop.add_writer(self._socket, self._send)
        except OSError:
            self.close()
        else:
            if self._awaits_room:
                self._awaits_room = False
                self._loop.remove_writer(self._socket)
                self._wake()

    def _refuse(self, refusal: Refusal) -> None:
        if not isinstance(refusal, NotLedHere):
            self._sidecar.refused(None, refusal)
        self._end_stream()
        self._is_refused, self._deadline = True, self._loop.call_later(_LINGER_SECONDS, self.close)
        if self._is_greeted:
            self._send(
                wire.framed(peer.SummarizeResponse(refusal=str(refusal), refusal_reason=refusal.REASON))
            )

    def _answer_grpc(self, why: str) -> None:
        """Just enough HTTP/2 to fail its call with that reason, which it then shows as a blind spot."""
        told = {":status": "200", "content-type": "application/grpc", "grpc-status": "9", "grpc-message": why}
        block = "".join(f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in told.items()).encode()
        self._send(b"\0\0\0\4\0\0\0\0\0")  # no settings, after which it begins stream 1
        self._grpc_answer = len(block).to_bytes(3, "big") + b"\1\5\0\0\0\1" + block


def _taken(received: bytearray, skipped: int, length: int) -> bytes:
    data = bytes(received[skipped : skipped + length])
    del received[: skipped + length]
    return data
