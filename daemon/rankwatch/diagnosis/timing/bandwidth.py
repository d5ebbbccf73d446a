"""Algorithm and bus bandwidth, as nccl-tests defines them, without the time spent waiting for late ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group
from rankwatch.diagnosis.timing.collector import OperationTimings

# Each operation counts this much less than the next.
_MEMORY = 0.98
# An end that nobody waited for is found by polling, which says nothing of a shorter operation.
_SHORTEST_POLLED_SECONDS = 0.025


@dataclass(slots=True)
class _Recent:
    bus_factor: float
    bytes: float = 0.0
    seconds: float = 0.0


class Bandwidth:
    def __init__(self) -> None:
        self._recent: dict[tuple[Group, str], _Recent] = {}

    def add(self, timed: OperationTimings) -> None:
        channel, timings, signature = timed.channel, timed.timings, timed.timings[0].signature
        op, members, size = signature.op, len(timings), signature.bytes
        if channel.kind is ChannelKind.PAIR:
            op, size = "send", min(timing.signature.bytes for timing in timings)
        elif op == "all_to_all":
            size = sum(timing.signature.bytes for timing in timings) // members
        elif op in ("gather", "scatter"):
            size *= members
        # The last rank to arrive waited for nobody. With a root, only those that receive have seen it all.
        if signature.is_rooted:
            timings = [t for t in timings if (t.rank == signature.root) == (op in ("reduce", "gather"))]
        if not size or not timings or channel.group is None or any(each.span for each in timings):
            return
        quickest = min(timings, key=lambda timing: timing.seconds)
        if quickest.seconds > (_SHORTEST_POLLED_SECONDS if quickest.polled else 0):
            recent = self._recent.setdefault((channel.group, op), _Recent(_bus_factor(op, members)))
            recent.bytes = recent.bytes * _MEMORY + size
            recent.seconds = recent.seconds * _MEMORY + quickest.seconds

    def forget(self, channels: set[Channel]) -> None:
        groups = {channel.group for channel in channels}
        self._recent = {key: recent for key, recent in self._recent.items() if key[0] not in groups}

    def rates(self) -> Iterator[tuple[Group, str, float, float]]:
        """Algorithm and bus bandwidth in bytes a second, by group and op."""
        for (group, op), recent in self._recent.items():
            yield group, op, recent.bytes / recent.seconds, recent.bus_factor * recent.bytes / recent.seconds


def _bus_factor(op: str, members: int) -> float:
    if op in ("broadcast", "reduce", "send"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (members - 1) / members
