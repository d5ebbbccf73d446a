"""What each step's time went to, on the rank that waited least in it.

The others waited for that rank, so whatever held it up held up the job. Its own time in operations is the
transfer alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

MAX_WAITING_STEPS = 1_024
MAX_STARVED = 2  # so that one of them is not the rank that came last
# Of a step. Ranks that waited alike to within this are equally good, and one that was sampled says more.
_ALIKE = 0.02

NO_OPTIMIZER = "no_optimizer"
NOT_SAMPLED = "not_sampled"
NO_LOADER = "no_loader"
UNTIMED = "untimed"
UNWATCHED_RANKS = "unwatched_ranks"
GPU = "gpu"


class Exposure(NamedTuple):
    group: str
    op: str
    may_overlap: bool = False


@dataclass(frozen=True, slots=True)
class Share:
    step: int
    steps: int
    until: float
    seconds: float
    exposed: dict[Exposure, float]
    sampled: float = 0.0  # from 0 to 1
    input_seconds: float = 0.0  # within what was sampled
    caveats: frozenset[str] = frozenset()
    ranks: int = 1  # that it was chosen from
    starved: tuple[int, ...] = ()  # of those, some whose loaders' workers do not keep up

    @property
    def waited(self) -> float:
        return sum(self.exposed.values()) - _ALIKE * self.seconds * self.sampled


@dataclass(slots=True)
class _Candidates:
    best: Share
    sources: set[object] = field(default_factory=set)


class LeastWaiting:
    """Chooses among a host's ranks, or among the choices of a job's hosts."""

    def __init__(self) -> None:
        self._steps: dict[int, _Candidates] = {}

    def add(self, source: object, share: Share) -> None:
        known = self._steps.get(share.step)
        if known is None:
            self._steps[share.step] = _Candidates(share, {source})
            if len(self._steps) > MAX_WAITING_STEPS:
                del self._steps[next(iter(self._steps))]
        elif source not in known.sources:
            best, ranks = known.best, known.best.ranks + share.ranks
            known.sources.add(source)
            known.best = replace(
                share if share.waited < best.waited else best,
                seconds=(best.seconds * best.ranks + share.seconds * share.ranks) / ranks,
                caveats=best.caveats | share.caveats,
                ranks=ranks,
                starved=(*best.starved, *share.starved)[:MAX_STARVED],
            )

    def shares(self) -> list[Share]:
        return [each.best for each in self._steps.values()]

    def remove(self, share: Share) -> None:
        del self._steps[share.step]
