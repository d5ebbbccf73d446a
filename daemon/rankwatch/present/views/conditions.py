"""The one word for how a job is doing."""

from __future__ import annotations

import enum
from collections.abc import Sequence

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


def outcome_condition(outcome: str) -> Condition:
    """Of a job that no longer reports, so one that is on record as running is lost."""
    return _BY_OUTCOME.get(outcome, Condition.LOST)


def job_condition(job: Job, incidents: Sequence[Incident], still: float | None) -> Condition:
    """`incidents` are its open ones, and `still` the seconds since its last progress, if it has made any."""
    if job.state != "running":
        return outcome_condition(job.outcome)
    if job.suspended:
        return Condition.SUSPENDED
    found = {_BY_KIND.get(incident.kind, Condition.FAULTY) for incident in incidents}
    if job.expecting:
        found.add(Condition.PAUSED)
    elif still is None:
        found.add(Condition.STARTING if job.outcome else Condition.RUNNING)
    elif still > max(job.stall_after_seconds, _FROZEN_AFTER_STEPS * job.step_seconds):
        found.add(Condition.PAUSED if any(rank.checkpoint.phase for rank in job.ranks) else Condition.FROZEN)
    return next((each for each in Condition if each in found), Condition.RUNNING)
