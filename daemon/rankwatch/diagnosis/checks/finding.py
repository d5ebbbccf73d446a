"""What a check returns."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from rankwatch.diagnosis.model.snapshot import Job, Operation

Ranks = tuple[int, ...]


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
    """Where ranks stopped making the same calls, before that showed."""

    kind: str  # "call_site" or "step"
    sequence: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str  # a row of kinds.py
    summary: str
    advice: str
    advice_while_running: str = ""  # which makes no sense for a job's dumps
    points_at: str = "neither"
    critical: bool = True
    final: bool = False  # the job cannot recover, so what happens next does not change the verdict
    in_checkpoint_code: bool = False  # a planner or a storage class raised
    culprits: Ranks = ()
    suspects: Ranks = ()
    waiting: Ranks = ()
    focus: Operation | None = None  # where the fault shows
    waited_seconds: float = 0.0
    sides: tuple[Side, ...] = ()
    chain: tuple[WaitLink, ...] = ()
    notes: tuple[str, ...] = ()
    partings: tuple[Parting, ...] = ()
    lost_seconds: float = 0.0  # by a job that runs on
    summary_when_over: str = ""  # of the whole of it, where `summary` is of the moment
    is_aftermath: bool = False  # it replaces no finding that has culprits

    @property
    def named(self) -> Ranks:
        return self.culprits + self.suspects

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
