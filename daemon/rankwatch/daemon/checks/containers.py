"""Ranks that died along with their relays, as all processes of a container do when it ends."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.model.departures import RELAY_LAG, is_nearly_full, went_with_its_container
from rankwatch.daemon.model.snapshot import Departure, Rank

# A container's first process exits within this time of the rank whose end makes it do so.
_TEARDOWN_SECONDS = 5.0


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
