"""What a host has cost across jobs. The fields are those of `rankwatch hosts --json`."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class HostRecord:
    host: str
    incidents: int = 0  # with a culprit on it, or with evidence against its hardware
    suspected: int = 0  # the others that name it
    jobs: int = 0
    fault_jobs: int = 0  # those with a fault that the host may have caused
    hardware: int = 0
    lost_seconds: float = 0.0
    last_at: float = 0.0
    exclude: bool = False
    reason: str = ""
    doubt: str = ""  # evidence that would do, if it were not from one other owner's jobs alone
    incident_ids: list[str] = field(default_factory=list)  # newest first
