"""Lays a job's ranks out as squares, host by host, marked by state and shaded by the waits they cause."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.present.text import duration, name_ranks
from rankwatch.present.views.incident import name_hosts

MAX_SQUARES = 2_048
MAX_NUMBERED_SQUARES = 64
# Shares of the time at which a square gets darker. They are fixed, so that a healthy job looks even.
SHADES = (0.02, 0.1, 0.25)
# A square of several ranks has the first of these that any of them is in.
STATES = (
    "culprit",
    "suspect",
    "stopped",
    "silent",
    "left",
    "waiting",
    "no progress",
    "unwatched",
    "running",
    "ended",
    "unknown",
)

_MAX_HOSTS_NAMED = 3
_MAX_COSTLIEST = 3
_JITTER_SECONDS = 1.0


class RankView(NamedTuple):
    number: int
    host: str = ""
    state: str = "unknown"
    caused: float = 0.0  # seconds by which it has made the average other rank wait


class Square(NamedTuple):
    number: int
    state: str
    shade: int
    title: str


@dataclass(frozen=True)
class HeatMap:
    hosts: dict[str, list[Square]]  # last and under "": those of no known host, or of several ranks
    ranks_per_square: int
    is_numbered: bool
    states: dict[str, str]  # with the ranks in each
    costliest: list[str]
    shades: Sequence[str] = tuple(f"{share:.0%}" for share in SHADES)


def heat_map(ranks: Sequence[RankView], seconds: float) -> HeatMap:
    """`ranks` are all of the job's, in order, and their waits were counted for `seconds`."""
    size, seconds = -(-len(ranks) // MAX_SQUARES) or 1, max(seconds, 1.0)
    hosts, by_state = defaultdict(list), defaultdict(list)
    for at in range(0, len(ranks), size):
        hosts[ranks[at].host if size == 1 else ""].append(_square(ranks[at : at + size], seconds))
    for rank in ranks:
        by_state[rank.state].append(rank)
    costliest = heapq.nlargest(_MAX_COSTLIEST, ranks, key=lambda rank: rank.caused)
    return HeatMap(
        {host: hosts[host] for host in sorted(hosts, key=lambda host: not host)},
        size,
        len(ranks) <= MAX_NUMBERED_SQUARES,
        {state: _placed(by_state[state]) for state in STATES if state in by_state},
        [
            f"{_placed([rank])}, {_cost(rank.caused, seconds)}"
            for rank in costliest
            if _shade(rank.caused, seconds)
        ],
    )


def _square(ranks: Sequence[RankView], seconds: float) -> Square:
    state, caused = min((rank.state for rank in ranks), key=STATES.index), max(rank.caused for rank in ranks)
    shade = _shade(caused, seconds)
    cost = f", made the others wait {_cost(caused, seconds)}" if shade else ""
    return Square(ranks[0].number, state, shade, f"{_placed(ranks)}: {state}{cost}")


def _shade(caused: float, seconds: float) -> int:
    return bisect.bisect(SHADES, caused / seconds) if caused >= _JITTER_SECONDS else 0


def _cost(caused: float, seconds: float) -> str:
    return f"{duration(caused)} ({min(caused / seconds, 1):.0%})"


def _placed(ranks: Sequence[RankView]) -> str:
    named, hosts = name_ranks(rank.number for rank in ranks), dict.fromkeys(rank.host for rank in ranks)
    if "" in hosts:
        return named
    return f"{named} on {name_hosts([*hosts], _MAX_HOSTS_NAMED)}"
