"""Evaluates the ranks that report to this sidecar."""

from __future__ import annotations

from rankwatch.daemon.checks import UNDECIDED, Verdict, diagnose
from rankwatch.daemon.evaluate.evaluator import Evaluator
from rankwatch.daemon.model.reconcile import reconcile, trim


class HostEvaluator(Evaluator):
    def verdicts(self, now: float) -> tuple[Verdict, Verdict]:
        """On a fault, and on a straggler."""
        reconcile(self.job, now)
        trim(self.job, now)
        fault = diagnose(self.job, now)
        self.attribute_waits(now)
        # The last seconds of a job that is ending say nothing of its pace.
        ending = any(rank.departure for rank in self.job.ranks.values())
        return fault, UNDECIDED if ending else self.straggler()
