"""Reads what an incident has cost from the account of its job, so that it and the report agree."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Protocol

from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.timing.timeline import MAX_CULPRITS, Hang
from rankwatch.proto.v1.query_pb2 import Incident

# The timings that show when a hang really ended come in within this time.
COST_SETTLES_SECONDS = 15.0


class Hangs(Protocol):
    def note_hangs(self, findings: Iterable[Finding], now: float) -> float: ...

    def note_recovery(self, culprits: Collection[int], places: Iterable[str], seconds: float) -> None: ...

    def hang_at(self, at: float, due_to: Collection[int | None]) -> Hang | None: ...


def hang_of(verdict: Finding | Incident, at: float, hangs: Hangs) -> Hang | None:
    """One without culprits is charged to nobody, unless timings show that it was due to a suspect."""
    culprits = set[int | None](verdict.culprits[:MAX_CULPRITS])
    return hangs.hang_at(at, culprits or {None, *verdict.suspects[:MAX_CULPRITS]})


def cost_of(finding: Finding, hung_at: float, hangs: Hangs, is_for_work: bool) -> float:
    """A wait for work is a pause in the account, so its own length is its cost."""
    if policy_of(finding.kind).is_about_pace:  # a straggler's hang is another incident's
        return finding.lost_seconds
    if not is_for_work and (hang := hang_of(finding, hung_at, hangs)) and hang.is_whole:
        return hang.seconds
    return finding.waited_seconds if math.isfinite(finding.waited_seconds) else 0


def length_of(incident: Incident) -> float:
    return max(incident.evidence.waited_seconds, incident.closed_at - incident.opened_at)
