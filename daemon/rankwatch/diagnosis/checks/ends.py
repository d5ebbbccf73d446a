"""How all other ranks ended, as each rank that left needs to know it, without a pass over them for each."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Callable, Sequence
from functools import cached_property

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.model.departures import RELAY_LAG, was_told_to_stop
from rankwatch.diagnosis.model.snapshot import NEVER, Rank

# A rank that lives this much longer than another was not killed along with it.
_OUTLIVE_SECONDS = 0.3

_Times = list[tuple[float, int]]  # each with its rank


def ends_of(context: CheckContext) -> Ends:
    return context.once(Ends, lambda: Ends(context.all_ranks))


class Ends:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks

    def all_others_finished_before(self, number: int, time: float) -> bool:
        return _of_another(self._last_to_finish, number) < time

    def was_outlived(self, number: int, died_at: float) -> bool:
        return _of_another(self._last_to_live, number) >= died_at

    def stopped_another(self, number: int, since: float, until: float) -> bool:
        """A rank that was still at work was told to stop within that time."""
        first = bisect.bisect_left(self._stops, (since, -1))
        return any(at <= until and rank != number for at, rank in self._stops[first : first + 2])

    @cached_property
    def _last_to_finish(self) -> _Times:
        return self._two_latest(_finished_at)

    @cached_property
    def _last_to_live(self) -> _Times:
        return self._two_latest(_outlived_deaths_until)

    @cached_property
    def _stops(self) -> _Times:
        at_work = (rank for rank in self._ranks if rank.departure is None or was_told_to_stop(rank))
        return sorted(
            (rank.stop_signal_at, rank.number) for rank in at_work if rank.stop_signal_at is not None
        )

    def _two_latest(self, time_of: Callable[[Rank], float]) -> _Times:
        return heapq.nlargest(2, ((time_of(rank), rank.number) for rank in self._ranks))


def _of_another(latest: _Times, number: int) -> float:
    return next((time for time, rank in latest if rank != number), NEVER)


def _finished_at(rank: Rank) -> float:
    departure = rank.departure
    return departure.left_at if departure and not departure.vanished and not departure.exception else math.inf


def _outlived_deaths_until(rank: Rank) -> float:
    own = rank.departure
    alive_until = own.ended_at if own and own.ended_at is not None else rank.heard_until
    exited_by_itself = own and own.exited_at is not None and (own.exit_status or 0) >= 0
    return max(
        math.nextafter(alive_until, NEVER) if exited_by_itself else alive_until - _OUTLIVE_SECONDS,
        NEVER if rank.stop_signal_at is None else rank.stop_signal_at + RELAY_LAG,
    )
