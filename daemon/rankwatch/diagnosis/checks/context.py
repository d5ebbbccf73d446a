"""The facts about a job at one time that several checks need."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

from rankwatch.diagnosis.model.departures import (
    CANCELLATION_SECONDS,
    RELAY_LAG,
    SETTLING_SECONDS,
    was_told_to_stop,
)
from rankwatch.diagnosis.model.snapshot import Channel, Failure, Job, Operation, Rank

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class CommunicationError:
    """A communication error on one rank: a failed operation, or an exception that came from elsewhere."""

    rank: Rank
    at: float
    failure: Failure
    operation: Operation | None


def error_of(rank: Rank) -> CommunicationError | None:
    operation, departure = rank.failed, rank.departure
    # Work that a rank abandoned as it left may fail without anyone caring.
    left_at = departure.left_at if departure else math.inf
    if operation and operation.failure and operation.ended_at is not None and operation.ended_at <= left_at:
        return CommunicationError(rank, operation.ended_at, operation.failure, operation)
    if departure and departure.exception and departure.code and departure.code.comes_from_elsewhere:
        text = f"{departure.exception.type}: {departure.exception.text}"
        return (
            None
            if was_told_to_stop(rank)
            else CommunicationError(rank, left_at, Failure(departure.code, text), None)
        )
    return None


class CheckContext:
    def __init__(
        self,
        job: Job,
        now: float,
        explained: frozenset[int] = frozenset(),
        mismatched: frozenset[Channel] = frozenset(),
    ) -> None:
        """The last two are the ranks and the channels that other findings account for."""
        self.job = job
        self.now = now
        self.explained = explained
        self.mismatched = mismatched
        self._facts: dict[Hashable, object] = {}
        self.all_ranks = job.watched_ranks()
        self.ranks = [r for r in self.all_ranks if r.number not in explained] if explained else self.all_ranks
        # Ranks are judged as of this time, which all that are reporting have told us about.
        self.horizon = min((rank.heard_until for rank in self.all_ranks if self.hears(rank)), default=now)

    def once(self, key: Hashable, compute: Callable[[], _Fact]) -> _Fact:
        """For a fact about all members of a group, which each of them would otherwise work out anew."""
        if key not in self._facts:
            self._facts[key] = compute()
        return cast(_Fact, self._facts[key])

    def hears(self, rank: Rank) -> bool:
        return rank.heard_until >= self.now - self.job.silent_after

    def hears_all(self, numbers: Iterable[int]) -> bool:
        return all((rank := self.job.watched(number)) and self.hears(rank) for number in numbers)

    @cached_property
    def errors(self) -> dict[int, CommunicationError]:
        return {rank.number: error for rank in self.ranks if (error := error_of(rank))}

    @cached_property
    def first_error(self) -> CommunicationError | None:
        return min(self.errors.values(), key=lambda error: error.at, default=None)

    @cached_property
    def cancelled_at(self) -> float | None:
        """When a user, scheduler or launcher told most of the ranks that were still there to stop."""
        times = [rank.stop_signal_at for rank in self.all_ranks if rank.stop_signal_at is not None]
        if not times:
            return None
        earliest = max(times) - CANCELLATION_SECONDS
        times = [time for time in times if time >= earliest]
        first = min(times)
        there = [
            r for r in self.all_ranks if r.stop_signal_at or not r.departure or r.departure.left_at >= first
        ]
        return first if 2 * len(times) > len(there) else None

    def may_be_cancelled(self, signalled_at: float) -> bool:
        """It would be, if the ranks that have been silent since were told to stop too."""
        known_until = signalled_at + SETTLING_SECONDS
        there = [
            r for r in self.all_ranks if not r.departure or r.departure.left_at >= signalled_at - RELAY_LAG
        ]
        silent = [r for r in there if not r.departure and r.heard_until < known_until]
        stopped = {*(r.number for r in silent), *(r.number for r in there if r.stop_signal_at is not None)}
        return bool(silent) and 2 * len(stopped) > len(there)

    def is_cancelled(self, at: float) -> bool:
        return self.cancelled_at is not None and 0 <= at - self.cancelled_at <= CANCELLATION_SECONDS
