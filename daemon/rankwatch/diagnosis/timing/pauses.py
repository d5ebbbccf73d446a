"""Finds a rank that is late only now and then, yet often enough to cost much."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankwatch.diagnosis.model.pace import Pausing

MAX_PAUSES = 1_024
MAX_SITES = 4_096
SHORTEST_SECONDS = 0.02
WINDOWS_SECONDS = 30.0, 120.0, 600.0
# Counted as their sum over the longest, so that one pause among jitter stays one.
FEWEST_PAUSES = 4.0
# Of all ranks' pauses. Ranks that pause by turns are not accused.
LEAST_SHARE = 0.75
# It has stopped once it has not paused for this many of its usual gaps.
_GAPS_TO_STOP = 3
# Of the longest pause: those that are shorter are counted only by their time.
_NOTABLE = 0.25


class _Pause(NamedTuple):
    at: float
    rank: int
    seconds: float  # for the average other rank
    site: object


class Pauses:
    def __init__(self) -> None:
        self._pauses: deque[_Pause] = deque(maxlen=MAX_PAUSES)
        self._rounds: Counter[object] = Counter()
        self._late_rounds: Counter[object] = Counter()

    def add(self, at: float, site: object, rank: int, seconds: float) -> None:
        """For every operation, with the rank that was charged most."""
        if len(self._rounds) >= MAX_SITES:
            self._rounds.clear()
            self._late_rounds.clear()
        self._rounds[site] += 1
        if seconds < SHORTEST_SECONDS:
            return
        self._late_rounds[site] += 1
        last = self._pauses[-1] if self._pauses else None
        # One pause shows in each group through which it spreads.
        if last and last.rank == rank and at - last.at < min(seconds, last.seconds) / 2:
            self._pauses[-1] = last._replace(seconds=last.seconds + seconds)
        else:
            self._pauses.append(_Pause(at, rank, seconds, site))

    def pausing(
        self, now: float, waiting: Sequence[int], running_time: Callable[[float], float]
    ) -> Pausing | None:
        # A call in which ranks wait nearly each time is there for that, as a barrier after evaluating is.
        pauses = [
            _Pause(running_time(each.at), *each[1:])
            for each in self._pauses
            if 2 * self._late_rounds[each.site] <= self._rounds[each.site]
        ]
        now = running_time(now)
        found = (_within([p for p in pauses if now - p.at <= w], now, waiting) for w in WINDOWS_SECONDS)
        return next(filter(None, found), None)


def _within(pauses: list[_Pause], now: float, waiting: Sequence[int]) -> Pausing | None:
    if not pauses:
        return None
    by_rank: defaultdict[int, float] = defaultdict(float)
    for each in pauses:
        by_rank[each.rank] += each.seconds
    rank = max(by_rank, key=by_rank.__getitem__)
    own, caused = [each for each in pauses if each.rank == rank], by_rank[rank]
    longest = max(each.seconds for each in own)
    if caused < FEWEST_PAUSES * longest or caused < LEAST_SHARE * sum(by_rank.values()):
        return None
    notable = [each for each in own if each.seconds >= _NOTABLE * longest]
    gap = (notable[-1].at - notable[0].at) / max(len(notable) - 1, 1)
    if not gap or now - notable[-1].at > max(_GAPS_TO_STOP * gap, WINDOWS_SECONDS[0] / 6):
        return None
    seconds = max(now, notable[-1].at + gap) - min(own[0].at, notable[0].at)
    return Pausing(rank, seconds, caused, len(notable), tuple(sorted(set(waiting) - {rank})))
