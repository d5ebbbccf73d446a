"""What evaluating one host's ranks and a whole job have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from rankwatch.daemon.evaluate.account import Account
from rankwatch.daemon.evaluate.joints import JointGroups
from rankwatch.diagnosis.checks import Diagnosis, Finding
from rankwatch.diagnosis.checks.doubt import Doubt, blame_all
from rankwatch.diagnosis.checks.slowdown import check_slowdown
from rankwatch.diagnosis.checks.straggler import Straggler, check_straggler
from rankwatch.diagnosis.model.snapshot import NEVER
from rankwatch.diagnosis.model.suspensions import is_suspended
from rankwatch.diagnosis.timing.attribution import HOLD_SECONDS, Episode, WaitAttribution
from rankwatch.history import learnt_waits
from rankwatch.history.clock import Now
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.incidents.stacks import StackSurvey, Subject
from rankwatch.history.incidents.tracker import IncidentTracker
from rankwatch.present.text import sentence
from rankwatch.present.wording.findings.pace import straggler_over
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident


class Evaluator:
    """A job can have faults, a straggler and a slowdown at once."""

    def __init__(
        self,
        subject: Subject,
        attribution: WaitAttribution,
        registry: IncidentRegistry,
        joints: JointGroups,
        on_saved: Callable[[Incident], None] = lambda _: None,
    ) -> None:
        self.job = subject.job
        self.account = Account(subject, attribution)
        self.faults = IncidentTracker(subject, registry, self.account, on_saved=on_saved)
        self.pace = IncidentTracker(subject, registry, self.account, about_pace=True, on_saved=on_saved)
        self.survey = StackSurvey(subject)
        self._attribution = attribution
        self._joints = joints
        self._episode: Episode | None = None
        self._subject, self._attempts = subject, registry.attempts
        self._has_recalled = False

    def carried(self) -> dict[str, Any]:
        pauses = {
            n: seconds for n, rank in self.job.ranks.items() if (seconds := rank.activity.longest_pause)
        }
        return {
            "attribution": self._attribution.carried(),
            "account": self.account.carried(),
            "episode": self._episode,
            "samples": self.pace.samples,
            "longest_pauses": self.job.longest_pauses | pauses,
            "learnt_waits": self.job.learnt_waits,
        }

    def resume(self, carried: dict[str, Any], saved_at: float) -> None:
        self._attribution.resume(carried["attribution"], saved_at)
        self.account.resume(carried["account"])
        self._episode = carried["episode"]
        self.pace.resume(carried["samples"])
        self.job.longest_pauses = carried["longest_pauses"]
        self.job.learnt_waits = carried["learnt_waits"]

    def recall_waits(self) -> None:
        """Those of the job's earlier runs, once a rank has said which submission this is."""
        if self.job.ranks and not self._has_recalled:
            self._has_recalled, subject = True, self._subject
            slurm_job = next(iter(self.job.ranks.values())).placement.slurm_job
            learnt_waits.recall(self.job.learnt_waits, self._attempts, subject.name, slurm_job, subject.owner)

    def note_suspension(self, now: float) -> None:
        """Its ranks go on one after another, so for a while their silence and their pace say nothing."""
        if is_suspended(self.job, now):
            self.job.listening_since = now
            self._attribution.hold(now + HOLD_SECONDS)

    def inspected(self, inspection: Inspection) -> None:
        self.faults.inspected(inspection)
        self.pace.inspected(inspection)
        self.survey.take(inspection)

    def attribute_waits(self, now: float, slice_seconds: float = 1.0) -> None:
        attribution = self._attribution
        if attribution.settle(now, slice_seconds):
            self.job.lateness = attribution.lateness(now)
            self.job.pausing = attribution.pauses.pausing(
                now, list(attribution.waited), attribution.timeline.running_time
            )

    def judge_pace(self, now: float) -> Diagnosis:
        if self._attribution.is_held(now):
            return Diagnosis(self.job, undecided=True)
        known = self.pace.named_by_kind()
        straggler = check_straggler(self.job, known.get("straggler", ()))
        slowdown = check_slowdown(self.job, "slowdown" in known, straggler is not None)
        if (episode := self._episode) and not straggler:
            self._episode = None
            self._attribution.extend(episode, NEVER)
            if episode.lost and episode.seconds:
                summary = sentence(straggler_over(episode.rank, episode.lost, episode.seconds))
                self.pace.sum_up_inherited("straggler", episode.lost, summary)
        return Diagnosis(
            self.job, tuple(filter(None, (straggler and self._completed(straggler, now), slowdown)))
        )

    def _completed(self, straggler: Straggler, now: float) -> Finding:
        """With what it has cost. A rank that may only pass a delay on becomes a suspect."""
        (rank,), job = straggler.culprits, self.job
        if self._episode is None or self._episode.rank != rank:
            self._episode = Episode(rank)
        judged = max(each.seconds for each in (job.lateness, job.pausing) if each and each.rank == rank)
        since = self._attribution.timeline.earlier(now, judged)
        self._attribution.extend(episode := self._episode, since)
        if episode.lost and episode.seconds:
            straggler = dataclasses.replace(
                straggler, lost_seconds=episode.lost, lasted_seconds=episode.seconds
            )
        doubt = Doubt.PASSES_A_DELAY_ON if self._attribution.may_inherit(rank, since) else None
        return dataclasses.replace(straggler, **blame_all([rank], doubt))

    def end(self, now: Now) -> None:
        self.faults.end(now)
        self.pace.end(now)
