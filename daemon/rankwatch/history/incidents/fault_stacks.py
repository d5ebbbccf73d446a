"""Takes the stacks of one fault's ranks for as long as it lasts, and keeps those that are of its wait."""

from __future__ import annotations

import itertools
import math
import random

from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.history.incidents.evidence import contrast_rank
from rankwatch.history.incidents.sameness import may_end
from rankwatch.history.incidents.stack_samples import StackSamples
from rankwatch.history.incidents.stacks import MAX_STACKS, StackRound, Subject
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Evidence

MAX_INSPECTED_RANKS = 8
MAX_INSPECTIONS = 32

# Stacks are taken again after the first of these, and then half as often each time, down to the second.
_RETAKE_SECONDS = 5.0, 60.0
# Samples come at random times, or they could fall at one point of each step.
_SAMPLE_SECONDS = 0.3, 0.9


class FaultStacks:
    def __init__(self, run: Subject) -> None:
        self.samples: StackSamples | None = None
        self._run = run
        self._retake_seconds = _RETAKE_SECONDS[0]
        self.start_over()

    @property
    def asked(self) -> set[int]:
        return self._round.asked

    def start_over(self) -> None:
        self.inspections: dict[int, Inspection] = {}  # the latest, from any round
        self._unconfirmed: dict[int, tuple[Inspection, float]] = {}  # with `_heard_until`
        self._asked_before: set[int] = set()
        self._round = StackRound(self._run, MAX_INSPECTIONS)

    def inherit(self, evidence: Evidence) -> None:
        """So that an incident's summary and advice stay as they are while the ranks are asked again."""
        known = [each.inspection for each in evidence.ranks if each.inspection.taken_at]
        self.inspections = {each.rank: Inspection.FromString(each.SerializeToString()) for each in known}

    def ask(self, finding: Finding, now: float) -> None:
        policy = policy_of(finding.kind)
        # Where the ranks are says something only while they are held there.
        is_due = now - self._round.asked_at >= self._retake_seconds and not self._round.is_awaited(now)
        if policy.samples_stacks and (not self.samples or self.samples.rank != finding.named[0]):
            self.samples, self._retake_seconds = StackSamples(finding.named[0]), _SAMPLE_SECONDS[0]
        if self.asked and is_due and not finding.final:
            self._asked_before, self._round = self.asked, StackRound(self._run, MAX_INSPECTIONS)
            self._retake_seconds = min(2 * self._retake_seconds, _RETAKE_SECONDS[1])
            if self.samples:
                wants_more = self.samples.wants_more
                self._retake_seconds = random.uniform(*_SAMPLE_SECONDS) if wants_more else _RETAKE_SECONDS[1]
        if policy.takes_all_stacks and not self.asked:
            self._round = StackRound(self._run, MAX_STACKS)
            self._round.ask_everyone(now)
        named = itertools.islice(filter(self._run.can_inspect, finding.named), MAX_INSPECTED_RANKS)
        self._round.ask((number for number in [*named, contrast_rank(finding)] if number is not None), now)

    def take(self, inspection: Inspection) -> bool:
        """Says whether it was asked for."""
        if wanted := self._round.take(inspection):
            self._unconfirmed[inspection.rank] = inspection, self._heard_until(inspection.rank)
        return wanted

    def confirm(self, finding: Finding) -> bool:
        """A wait can end while a stack is taken, so one counts once later news shows the wait to last.

        Says whether the incident should be described anew.
        """
        before = len(self._unconfirmed)
        for number, (inspection, heard_until) in list(self._unconfirmed.items()):
            if may_end(finding) and self._heard_until(number) == heard_until < math.inf:
                continue
            del self._unconfirmed[number]
            self.inspections[number] = inspection
            if self.samples:
                self.samples.add(inspection)
        is_complete = len(self._round.inspections) == len(self.asked)
        return len(self._unconfirmed) < before and (len(self.asked) <= MAX_INSPECTIONS or is_complete)

    def is_gathering(self, now: float) -> bool:
        awaited = self.asked - self.inspections.keys() - self._asked_before
        return bool(awaited) and (self._round.is_awaited(now) or bool(self._unconfirmed))

    def _heard_until(self, number: int) -> float:
        rank = self._run.job.ranks.get(number)
        return rank.heard_until if rank else math.inf
