"""What a check returns: facts, and no sentence. `rankwatch.present` words them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from rankwatch.diagnosis.checks.doubt import Doubt, Doubts
from rankwatch.diagnosis.model.snapshot import Job, Operation

Ranks = tuple[int, ...]
Places = tuple[str, ...]  # hashes of where one rank has been


@dataclass(frozen=True)
class Side:
    """Ranks that did the same thing. No operation means that they made no call."""

    ranks: Ranks
    operation: Operation | None = None


@dataclass(frozen=True)
class WaitLink:
    waiters: Ranks
    awaited: Ranks
    operation: Operation


@dataclass(frozen=True)
class Parting:
    """Where some ranks stopped making the same calls as the others, before that showed."""

    sequence: int
    ranks: Ranks
    others: Ranks


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Each check has a subclass with the facts that are its own, by which its wording is chosen."""

    kind: str  # a row of kinds.py
    points_at: str = "neither"  # or "code" or "hardware"
    critical: bool = True
    final: bool = False  # the job cannot recover, so what happens next does not change the verdict
    culprits: Ranks = ()
    suspects: Ranks = ()
    doubts: Doubts = field(default_factory=dict)
    waiting: Ranks = ()
    focus: Operation | None = None  # where the fault shows
    waited_seconds: float = 0.0
    sides: tuple[Side, ...] = ()
    chain: tuple[WaitLink, ...] = ()
    partings: tuple[Parting, ...] = ()
    began_at_parting: bool = False  # the first of those is the likely cause
    lost_seconds: float = 0.0  # by a job that runs on
    places: tuple[Places, ...] = ()  # of each late rank, by which the wait is learnt if it ends by itself
    is_for_work: bool = False  # the ranks that it names still work

    @property
    def named(self) -> Ranks:
        return self.culprits + self.suspects

    @property
    def is_aftermath(self) -> bool:
        """It replaces no finding that has culprits."""
        return not self.culprits and Doubt.TOLD_TO_STOP in self.doubts

    @property
    def holds_ranks_up(self) -> bool:
        return bool(self.waiting or self.waited_seconds)

    @cached_property
    def involved(self) -> frozenset[int]:
        return frozenset().union(self.named, self.waiting, *(side.ranks for side in self.sides))


class Undecided(enum.Enum):
    """Something is wrong, and news that is on its way could change who is to blame."""

    UNDECIDED = enum.auto()


UNDECIDED: Final = Undecided.UNDECIDED
Verdict = Finding | Undecided | None


@dataclass(frozen=True)
class Diagnosis:
    """Faults of which none explains another."""

    job: Job  # which the findings are about
    findings: tuple[Finding, ...] = ()
    undecided: bool = False  # there may be one more

    @classmethod
    def of(cls, job: Job, verdict: Verdict) -> Diagnosis:
        return cls(job, (verdict,) if isinstance(verdict, Finding) else (), verdict is UNDECIDED)
