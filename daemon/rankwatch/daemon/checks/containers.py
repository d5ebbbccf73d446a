"""Ranks that died along with their relays, as all processes of a container do when it ends."""

from __future__ import annotations

import signal
from collections.abc import Iterable

from rankwatch.daemon.checks.context import RELAY_LAG, CheckContext
from rankwatch.daemon.model.snapshot import Departure, Rank
from rankwatch.proto.text import size

# A container's first process exits within this time of the rank whose end makes it do so.
_TEARDOWN_SECONDS = 5.0
# Memory is sampled twice a second, so the last sample falls short of the limit that was hit.
_NEARLY_FULL = 0.9


def went_with_its_container(departure: Departure) -> bool:
    """Nothing shows a cause of its own."""
    return (
        departure.with_relay and not departure.exception and departure.exit_status in (None, -signal.SIGKILL)
    )


def ended_by_a_neighbour(context: CheckContext) -> set[int]:
    """The ranks whose container ended because another of its ranks did."""
    ends: dict[tuple[str, int], list[float]] = {}
    for rank in context.ranks:
        if (departure := rank.departure) and departure.ended_at and not went_with_its_container(departure):
            ends.setdefault((rank.placement.host, departure.container), []).append(departure.ended_at)
    return {
        rank.number
        for rank in context.ranks
        if (departure := rank.departure) and went_with_its_container(departure)
        for ended_at in ends.get((rank.placement.host, departure.container), ())
        if -RELAY_LAG <= departure.left_at - ended_at <= _TEARDOWN_SECONDS
    }


def may_hide_a_crash(departure: Departure, ranks: Iterable[Rank]) -> bool:
    """Its exit status is not known, and that of a neighbour may have been what ended their container."""
    if (
        not went_with_its_container(departure)
        or departure.exit_status is not None
        or is_nearly_full(departure)
    ):
        return False
    others = (rank.departure for rank in ranks if rank.departure and rank.departure is not departure)
    return any(other.container == departure.container and other.with_relay for other in others)


def is_nearly_full(departure: Departure) -> bool:
    return departure.cgroup_bytes >= _NEARLY_FULL * departure.cgroup_limit_bytes > 0


def memory_use(departure: Departure) -> str:
    """Such as `the container last used 1.9 GiB of its limit of 2.0 GiB`."""
    if departure.cgroup_limit_bytes:
        used, limit = size(departure.cgroup_bytes), size(departure.cgroup_limit_bytes)
        return f"the container last used {used} of its memory limit of {limit}"
    if departure.resident_bytes:
        return f"the process last used {size(departure.resident_bytes)} of memory, with no limit"
    return "its use of memory is not known"


def next_step(departure: Departure, who: str) -> tuple[str, str]:
    if is_nearly_full(departure):
        return "code", (
            "The container most likely ran out of memory. Use less, with fewer DataLoader workers for one, or"
            " raise its limit."
        )
    return "neither", (
        f"The host is up. Find out why the container of {who} ended: its exit code and log, `kubectl describe"
        " pod`, and dmesg for a crash or an out-of-memory kill."
    )
