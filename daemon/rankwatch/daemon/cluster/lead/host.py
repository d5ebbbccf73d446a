"""What a lead knows of one stream, and what it has yet to tell it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.status import HostStatus
from rankwatch.daemon.model.snapshot import Channel


@dataclass(eq=False)
class Host:
    member: str
    is_own: bool
    heard_at: float
    wake: Callable[[], None] = lambda: None
    connected: bool = True
    status: HostStatus = field(default_factory=HostStatus)
    digest_version: int = 0
    offset: float = math.inf  # from its clock to the lead's
    ranks: set[int] = field(default_factory=set)
    channels: list[Channel] = field(default_factory=list)
    ids: dict[Channel, int] = field(default_factory=dict)
    disagreements: dict[Channel, int] = field(default_factory=dict)
    epoch: int = 0  # of the details that are wanted
    detailed_epoch: int = 0
    # Not yet sent.
    ranges: dict[int, tuple[int, int, int, int]] = field(default_factory=dict)  # after, until, parts, version
    inspect: list[int] = field(default_factory=list)
    incidents: dict[str, bytes] = field(default_factory=dict)
    urgent: bool = False
    ordered_at: float = -math.inf

    def is_live(self, now: float, patience: float) -> bool:
        return self.connected and now - self.heard_at <= patience

    def ask_for_summary(self) -> None:
        self.urgent = True
        self.wake()
