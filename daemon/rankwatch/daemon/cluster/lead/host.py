"""What a lead knows of one stream, and what it has yet to tell it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwatch.daemon.cluster.status import HostStatus
from rankwatch.diagnosis.model.snapshot import Channel
from rankwatch.proto.v1.query_pb2 import Stacks


@dataclass(eq=False, slots=True)
class Host:
    member: str
    is_own: bool
    heard_at: float
    wake: Callable[[], None] = lambda: None
    connected: bool = True
    status: HostStatus = field(default_factory=HostStatus)
    timings_known_until: float = -math.inf  # from its earlier stream
    offset: float = math.inf  # from its clock to the lead's
    all_ranks: set[int] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)  # those that are examined
    rivals: set[int] = field(default_factory=set)  # ranks that it claims, and another host has
    unread: list[bytes] = field(default_factory=list)  # summaries of its channels, until they are needed
    channels: list[Channel] = field(default_factory=list)
    ids: dict[Channel, int] = field(default_factory=dict)
    disagreements: dict[Channel, int] = field(default_factory=dict)
    waits: bytes = b""  # its latest Waits
    operations: bytes = b""  # its latest HostOperations
    epoch: int = 0  # of the details that are wanted
    detailed_epoch: int = 0
    # Not yet sent.
    ranges: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # by channel: after, until, parts
    inspect: list[int] = field(default_factory=list)
    histories: list[tuple[int, int, int]] = field(default_factory=list)  # rank, channel, before
    stacks: bytes = b""
    attempt: bytes = b""
    incidents: dict[str, bytes] = field(default_factory=dict)
    urgent: bool = False
    ordered_at: float = -math.inf

    def is_live(self, now: float, patience: float) -> bool:
        return self.connected and now - self.heard_at <= patience

    def give_stacks(self, stacks: Stacks) -> None:
        self.stacks = stacks.SerializeToString()
        self.wake()

    def ask_for_summary(self) -> None:
        self.urgent = True
        self.wake()

    def disconnect(self) -> None:
        self.connected = False
        self.wake()
