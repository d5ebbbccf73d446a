"""InfiniBand, RoCE and EFA ports, from sysfs. Only what changes after the first look is an event."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from rankwatch.client.relay.hardware.log import LOOKS_BETWEEN_COUNTERS, HardwareLog, Source
from rankwatch.proto.hardware import HardwareKind

SYSFS_VARIABLE = "RANKWATCH_SYSFS"
MAX_PORTS = 64

# ACTIVE and ACTIVE_DEFER.
_UP_STATES = (4, 5)
_LINK_DOWNED = "counters/link_downed"
_ERROR_COUNTERS = (
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/local_ack_timeout_err",
    # EFA's, whose state is always ACTIVE.
    "hw_counters/unresponsive_remote_events",
    "hw_counters/impaired_remote_conn_events",
    "hw_counters/retrans_timeout_events",
    "hw_counters/rx_drops",
    "hw_counters/rdma_read_wr_err",
    "hw_counters/rdma_write_wr_err",
)
# With the bytes in one count. The last two are EFA's.
_TRAFFIC_COUNTERS = {
    "counters/port_xmit_data": 4,
    "counters/port_rcv_data": 4,
    "hw_counters/tx_bytes": 1,
    "hw_counters/rx_bytes": 1,
}
# Between two readings. The fabric's own management sends less.
_TRAFFIC_BYTES = 64 * 1024


def ports_folder() -> Path:
    return Path(os.environ.get(SYSFS_VARIABLE) or "/sys", "class/infiniband")


def find_ports() -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(ports_folder().glob("*/ports/*"))[:MAX_PORTS]
    return []


def is_up(port: Path) -> bool | None:
    """None if it cannot be told. The port of a NIC that has vanished is down."""
    state = _number(port / "state")
    if state is None:
        return None if os.path.exists(port) else False
    return state in _UP_STATES


def has_counters(port: Path) -> bool:
    """A pod without the host's network sees only a port's state."""
    return any(_number(port / name) is not None for name in _TRAFFIC_COUNTERS)


def _nccl_may_use(device: str, port: str) -> bool:
    """NCCL_IB_HCA lists prefixes, each perhaps with a port. `^` makes it exclude, and `=` match exactly."""
    setting = os.environ.get("NCCL_IB_HCA", "")
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    entries = [[*entry.split(":"), ""] for entry in listed.removeprefix("=").split(",") if entry]
    matches = device.__eq__ if listed.startswith("=") else device.startswith
    return not entries or excludes != any(matches(name) and own in ("", port) for name, own, *_ in entries)


class Port:
    def __init__(self, folder: Path, log: HardwareLog) -> None:
        self._folder = folder
        self._log = log
        self._source = Source(f"{folder.parents[1].name}:{folder.name}", unused=True)
        self._may_be_used = _nccl_may_use(folder.parents[1].name, folder.name)
        self._has_been_up = self._seen_down = False
        self._counters: dict[str, int] = {}
        self._looks = 0

    def look(self, thoroughly: bool) -> None:
        up = is_up(self._folder)
        self._has_been_up |= bool(up)
        if up is None or not self._has_been_up:  # an uncabled port is down for good
            return
        if not up and self._seen_down:
            return
        if not up:
            self._read_traffic()
        self._log.set_state(HardwareKind.PORT_DOWN, self._source, not up)
        came_back, self._seen_down = self._seen_down, not up
        if came_back:  # its counters tell of that outage, which is known
            self._counters, self._looks = {}, 0
        if up and (thoroughly or self._looks % LOOKS_BETWEEN_COUNTERS == 0):
            self._read_counters()
        self._looks += 1

    def _read_traffic(self) -> None:
        if self._source.unused and self._may_be_used:
            traffic = sum(self._rise(name) * unit for name, unit in _TRAFFIC_COUNTERS.items())
            self._source = self._source._replace(unused=traffic < _TRAFFIC_BYTES)

    def _read_counters(self) -> None:
        self._read_traffic()
        if rise := self._rise(_LINK_DOWNED):  # between two looks
            self._log.happened(HardwareKind.PORT_DOWN, self._source, count=rise)
        for name in _ERROR_COUNTERS:
            if rise := self._rise(name):
                self._log.happened(HardwareKind.PORT_ERRORS, self._source, Path(name).name, count=rise)

    def _rise(self, name: str) -> int:
        if (value := _number(self._folder / name)) is None:
            return 0
        before, self._counters[name] = self._counters.get(name, value), value
        return max(value - before, 0)  # an administrator may reset it


def _number(file: Path) -> int | None:
    """Of a text such as "12" or "4: ACTIVE". Some counters read "N/A (no PMA)"."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.read_text().partition(":")[0])
    return None
