"""What a sidecar is told when it starts. `rankwatch daemon --help` gives each flag and variable."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.common.addresses import DEFAULT_HTTP, default_state_dir, find_socket

DEFAULT_STALL_AFTER = 10.0
# As an address: the default one if it is free, and any free port if not.
AUTO = "auto"
DEFAULT_PEER_PORT = 19_401


class StartupError(Exception):
    """The sidecar cannot start. The text is one line for its user."""


class SocketTaken(StartupError):
    """Another sidecar has the socket."""

    EXIT_CODE = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    socket: Path = field(default_factory=find_socket)
    http: str = DEFAULT_HTTP
    state_dir: Path = field(default_factory=default_state_dir)
    stall_after: float = DEFAULT_STALL_AFTER
    idle_after: float | None = None  # by default it follows from the above, and from the job's own pauses
    host_name: str = ""  # replaces the host name that each rank reports
    report_dir: Path | None = None
    exit_when_idle: float | None = None
    peer_listen: str = ""
    peer_advertise: str = ""
    lead: str = ""
    peer_tls: str = "off"  # or "on" or "mutual", as is the next
    http_tls: str = "off"
    peer_tls_name: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    http_token_file: Path | None = None
    webhook: str = field(default="", repr=False)
    on_incident: str = field(default="", repr=False)

    @property
    def is_unattended(self) -> bool:
        """Nobody is there to mend the settings of a sidecar that `rankwatch run` has started."""
        return self.exit_when_idle is not None


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or not port.isascii() or not port.isdigit() or int(port) > 65_535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]") or "0.0.0.0", int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
