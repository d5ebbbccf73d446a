"""Evaluates the ranks that report to this sidecar."""

from __future__ import annotations

from rankwatch.daemon.evaluate.evaluator import Evaluator
from rankwatch.diagnosis.checks import UNDECIDED, Diagnosis
from rankwatch.diagnosis.model.reconcile import reconcile, trim


class HostEvaluator(Evaluator):
    def verdicts(self, run: str, now: float) -> tuple[Diagnosis, Diagnosis]:
        """On faults, and on pace."""
        self.recall_waits()
        self.note_suspension(now)
        reconcile(self.job, now)
        trim(self.job, now)
        faults = self._joints.diagnose(run, self.job, now)
        self.attribute_waits(now)
        # The last seconds of a job that is ending say nothing of its pace.
        ending = any(rank.departure for rank in self.job.ranks.values())
        return faults, Diagnosis.of(self.job, UNDECIDED) if ending else self.judge_pace(now)
