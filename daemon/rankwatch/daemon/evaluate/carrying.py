"""Saves what an evaluator knows of a job's past, and gives it to that of the next sidecar.

What holds now is not carried over, since relays and hosts say it all again on their new streams.
"""

from __future__ import annotations

import sys

from rankwatch.daemon.evaluate import account, losses, step_split
from rankwatch.daemon.evaluate import evaluator as evaluators
from rankwatch.daemon.evaluate import pauses as pause_account
from rankwatch.daemon.evaluate.evaluator import Evaluator
from rankwatch.diagnosis.model import activity, errands, pace
from rankwatch.diagnosis.model.snapshot import NEVER
from rankwatch.diagnosis.timing import attribution, pauses, requests, step_spans, steps, timeline
from rankwatch.history.carryovers import Carryover, Carryovers
from rankwatch.history.incidents import stack_samples
from rankwatch.history.incidents.stacks import Subject
from rankwatch.proto.v1.owner_pb2 import Owner

CARRIED_MODULES = (
    sys.modules[__name__], account, activity, attribution, errands, evaluators, losses, pace, pause_account,
    pauses, requests, stack_samples, step_spans, step_split, steps, timeline,
)  # fmt: skip
SAVE_SECONDS = 2.0
LONGEST_SAVE_SECONDS = 8.0

_RANKS_SAVED_PER_SECOND = 1_000


def job_of(carryover: Carryover) -> tuple[str, Owner]:
    return carryover["name"], Owner.FromString(carryover["owner"])


class Carrier:
    def __init__(self, subject: Subject, evaluator: Evaluator, carryovers: Carryovers) -> None:
        self._subject = subject
        self._evaluator = evaluator
        self._carryovers = carryovers
        self._saved_at, self._changes = NEVER, 0

    def resume(self, carryover: Carryover, now: float) -> None:
        self._evaluator.resume(carryover["evaluator"], carryover["saved_at"])
        self._saved_at = now

    def save_if_due(self, now: float) -> None:
        period = max(SAVE_SECONDS, len(self._subject.job.ranks) / _RANKS_SAVED_PER_SECOND)
        # What was saved before an incident closed would open it again, and before it opened lacks its hang.
        trackers = self._evaluator.pace, self._evaluator.faults
        before, self._changes = self._changes, sum(each.opens_and_closes for each in trackers)
        if now - self._saved_at >= min(period, LONGEST_SAVE_SECONDS) or before != self._changes:
            self.save(now)

    def save(self, now: float) -> None:
        subject, self._saved_at = self._subject, now
        carryover = {"name": subject.name, "owner": subject.owner.SerializeToString(), "saved_at": now}
        self._carryovers.save(subject.id, carryover | {"evaluator": self._evaluator.carried()})

    def end(self) -> None:
        """A job that has only gone silent may come back."""
        if self._evaluator.account.has_outcome:
            self._carryovers.save(self._subject.id, None)
