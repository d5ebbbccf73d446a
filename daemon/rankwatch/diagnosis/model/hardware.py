"""What a GPU or a NIC's port has said of itself, and what that is evidence of."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.proto.hardware import HardwareKind

# Those for which NVIDIA's catalogue asks for a reset, a reboot or a repair.
_HARDWARE_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})
# It also comes in cascades, on the neighbours of a GPU whose process has gone.
CONTAINED_XID = 94
# Blackwell's. Each has cases that need a reset and cases that pass, and NVML gives only the number.
NVLINK_XIDS = range(144, 151)
# Not 45, which follows any kill, nor 109, which has both kinds of cause.
_APPLICATION_XIDS = frozenset({13, 31, 43, 68})
# The other counters also rise on working links, or when the peer has died.
_FATAL_COUNTERS = ("local_link_integrity_errors", "excessive_buffer_overrun_errors")
_FAULTS = (
    HardwareKind.ECC,
    HardwareKind.GPU_LOST,
    HardwareKind.RESET_NEEDED,
    HardwareKind.NVLINK_DOWN,
    HardwareKind.PORT_DOWN,
)


@dataclass(frozen=True, slots=True)
class HardwareEvent:
    kind: HardwareKind
    device: str  # a GPU's UUID, or DEVICE:PORT
    began_at: float  # when it was noticed, which is never too early
    last_at: float
    ongoing: bool = False
    gpu_index: int | None = None
    xid: int = 0
    detail: str = ""
    count: int = 1
    unused: bool = False  # nothing shows that the port has carried the job's traffic

    @property
    def points_at(self) -> str:
        """If work stopped at the time. "neither" for what also happens to jobs that run on."""
        if self.kind is HardwareKind.XID and self.xid in _APPLICATION_XIDS:
            return "code"
        is_fault = (
            self.kind in _FAULTS
            or (self.kind is HardwareKind.XID and self.xid in _HARDWARE_XIDS)
            or (self.kind is HardwareKind.PORT_ERRORS and self.detail in _FATAL_COUNTERS)
        )
        return "hardware" if is_fault and not self.unused else "neither"

    @property
    def is_of_a_link(self) -> bool:
        """It can stop communication, but no rank's own work."""
        return self.kind.is_of_a_port or self.kind is HardwareKind.NVLINK_DOWN
