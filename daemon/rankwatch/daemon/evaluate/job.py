"""Evaluates a whole job, from the details that its hosts have sent."""

from __future__ import annotations

from collections.abc import Mapping

from rankwatch.daemon.evaluate.evaluator import Evaluator
from rankwatch.diagnosis.checks import Diagnosis, Verdict
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.unreachable import check_unreachable
from rankwatch.diagnosis.model.reconcile import compare_after, reconcile
from rankwatch.diagnosis.model.snapshot import Channel


class JobEvaluator(Evaluator):
    def take_details(self, focuses: Mapping[Channel, int], now: float) -> None:
        """They hold operations around each focus, and around the oldest unfinished ones."""
        for channel in self.job.channels.values():
            if channel in focuses:
                compare_after(channel, focuses[channel] - 1)
            elif channel.tracks:
                compare_after(channel, min(track.settled_until for track in channel.tracks.values()))
        reconcile(self.job, now)

    def diagnose(self, run: str, now: float) -> Diagnosis:
        return self._joints.diagnose(run, self.job, now)

    def silence(self, now: float) -> Verdict:
        """All that can be found without details."""
        return check_unreachable(CheckContext(self.job, now), None)
