"""Ranks that died along with their relays, as all processes of a container do when it ends."""

from __future__ import annotations

from collections import Counter

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.model.departures import (
    RELAY_LAG,
    TEARDOWN_SECONDS,
    is_nearly_full,
    went_with_its_container,
)
from rankwatch.diagnosis.model.snapshot import Departure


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
        if -RELAY_LAG <= departure.left_at - ended_at <= TEARDOWN_SECONDS
    }


def may_hide_a_crash(departure: Departure, context: CheckContext) -> bool:
    """Its exit status is not known, and that of a neighbour may have been what ended their container."""
    if (
        not went_with_its_container(departure)
        or departure.exit_status is not None
        or is_nearly_full(departure)
    ):
        return False
    return died_with_relays(context)[departure.container] > 1


def died_with_relays(context: CheckContext) -> Counter[int]:
    """Ranks, by container."""
    departures = (rank.departure for rank in context.ranks if rank.departure and rank.departure.with_relay)
    return context.once(died_with_relays, lambda: Counter(each.container for each in departures))
