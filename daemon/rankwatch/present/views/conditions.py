"""The one word for how a job is doing."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from rankwatch.present.views.pauses import is_awaited
from rankwatch.proto.v1.query_pb2 import Incident, Job

# A job is frozen once it has been still for its stall threshold and for this many of its steps.
_FROZEN_AFTER_STEPS = 3


class Condition(enum.Enum):
    """Worst first. Each has a sign of its own, for those who do not see its colour."""

    HUNG = "‖", "bad"
    FAULTY = "!", "bad"
    FROZEN = "❄", "bad"
    UNREACHABLE = "⊘", "warn"
    SLOW = "▼", "warn"
    SUSPENDED = "z", "quiet"
    PAUSED = "…", "good"
    STARTING = "▷", "good"
    RUNNING = "▶", "good"
    CRASHED = "✕", "bad"
    LOST = "?", "warn"
    STOPPED = "■", "quiet"
    FINISHED = "✓", "quiet"

    def __init__(self, sign: str, tone: str) -> None:
        self.sign, self.tone = sign, tone

    @property
    def word(self) -> str:
        return self.name.lower()


_BY_KIND = {
    "absent": Condition.HUNG,
    "deadlock": Condition.HUNG,
    "stuck": Condition.HUNG,
    "idle": Condition.FROZEN,
    "unreachable": Condition.UNREACHABLE,
    "straggler": Condition.SLOW,
    "slowdown": Condition.SLOW,
}
_BY_OUTCOME = {
    "finished": Condition.FINISHED,
    "failed": Condition.CRASHED,
    "stopped": Condition.STOPPED,
}


def kind_condition(kind: str) -> Condition:
    """What an open incident of that kind makes of its job."""
    return _BY_KIND.get(kind, Condition.FAULTY)


def is_hang(kind: str) -> bool:
    return kind_condition(kind) in (Condition.HUNG, Condition.FROZEN)


def outcome_condition(outcome: str) -> Condition:
    """Of a job that no longer reports, so one that is on record as running is lost."""
    return _BY_OUTCOME.get(outcome, Condition.LOST)


def job_condition(job: Job, incidents: Sequence[Incident], still: float | None) -> Condition:
    """`incidents` are its open ones, and `still` the seconds since its last progress, if it has made any."""
    if job.state != "running":
        return outcome_condition(job.outcome)
    if job.suspended:
        return Condition.SUSPENDED
    found = {_without_incidents(job, still), *(kind_condition(incident.kind) for incident in incidents)}
    return next(each for each in Condition if each in found)


def _without_incidents(job: Job, still: float | None) -> Condition:
    if job.expecting or job.pause.work == "requests":
        return Condition.PAUSED
    if job.starting or (still is None and job.outcome):
        return Condition.STARTING
    if job.pause.work or is_awaited(job):
        return Condition.PAUSED
    if still is None or still <= max(job.stall_after_seconds, _FROZEN_AFTER_STEPS * job.step_seconds):
        return Condition.RUNNING
    # Without steps, nothing says how soon it should go on.
    is_due = job.steps and not job.serving and not any(rank.checkpoint.phase for rank in job.ranks)
    return Condition.FROZEN if is_due else Condition.PAUSED
