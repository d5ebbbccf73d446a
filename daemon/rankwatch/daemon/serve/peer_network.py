"""A sidecar's port for peers, and its connections to the leads of its jobs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket

from rankwatch.daemon.cluster.member.connection import keep_reporting
from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.serve import tls
from rankwatch.daemon.serve.listening import bind_port
from rankwatch.daemon.serve.peer_service import PeerServer
from rankwatch.daemon.settings import AUTO, DEFAULT_PEER_PORT, StartupError, join_address, split_address
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.proto.membership import lead_file

log = logging.getLogger(__name__)


class Network:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._settings = sidecar.settings
        self._client_tls, self._server_tls = tls.peer_contexts(self._settings)
        self._server: PeerServer | None = None
        self._reserved: socket.socket | None = None
        self._connections: dict[Reporter, asyncio.Task[None]] = {}

    async def start(self) -> None:
        settings, own = self._settings, ""
        if settings.peer_listen == AUTO:
            self._reserved = _reserve_port()
            own = f":{self._reserved.getsockname()[1]}"
        elif settings.peer_listen:
            host, port = split_address(settings.peer_listen)[0], self._listen(settings.peer_listen)
            own = f":{port}" if host in ("0.0.0.0", "::") else join_address(host, port)
        self._sidecar.peer_address = settings.peer_advertise or own
        self._tell_trainers(settings.lead or self._sidecar.peer_address)

    async def update(self) -> None:
        reporters = set(self._sidecar.reporters())
        for reporter in reporters - self._connections.keys():
            self._connections[reporter] = asyncio.create_task(
                keep_reporting(reporter, self._client_tls, self._settings.peer_tls_name)
            )
        for reporter in self._connections.keys() - reporters:
            self._connections.pop(reporter).cancel()
        if self._reserved and any(0 in each.run.feeds for each in reporters) and not self._settings.lead:
            self._open_reserved_port(self._reserved)

    async def stop(self) -> None:
        for connection in self._connections.values():
            connection.cancel()
        if self._reserved:
            self._reserved.close()
        if self._server:
            self._server.close()

    def _open_reserved_port(self, reserved: socket.socket) -> None:
        port, self._reserved = reserved.getsockname()[1], None
        reserved.close()
        try:
            self._listen(f"0.0.0.0:{port}")
        except StartupError as error:
            log.error("%s, so each host judges its own ranks", error)

    def _listen(self, address: str) -> int:
        """Returns the port."""
        listener, host = bind_port(address), split_address(address)[0]
        port: int = listener.getsockname()[1]
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():  # it may be known by either kind
            listener.close()
            try:
                listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            except OSError:
                listener = bind_port(join_address(host, port))
        self._server = PeerServer(self._sidecar, listener, self._server_tls)
        log.info("listening for peers on %s", join_address(host, port))
        return port

    def _tell_trainers(self, address: str) -> None:
        """The file stays when the sidecar stops, for jobs that start during a restart."""
        file = lead_file(self._settings.socket)
        partial = file.with_name(f"{file.name}.partial")
        try:
            if address:
                partial.unlink(missing_ok=True)
                with partial.open("x") as out:
                    out.write(f"{address}\n")
                partial.chmod(0o644)
                partial.replace(file)
            else:
                file.unlink(missing_ok=True)
        except OSError as error:
            log.error("cannot write %s: %s, so each host judges its own ranks", file, error.strerror)
            with contextlib.suppress(OSError):
                file.unlink()


def _reserve_port() -> socket.socket:
    """Bound but closed to connections, until a job that spans hosts needs it."""
    reserved = socket.socket()
    with contextlib.suppress(OSError), socket.create_server(("", DEFAULT_PEER_PORT)):
        # After a restart, connections that are still closing must not cost the lead its port.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind(("", DEFAULT_PEER_PORT))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError:
        reserved.bind(("", 0))
    return reserved
