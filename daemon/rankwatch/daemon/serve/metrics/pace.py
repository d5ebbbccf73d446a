"""The metrics of a job's progress, and of where its time goes."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.daemon.serve.metrics.families import Samples
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.diagnosis.checks.patience import LEARNT_FACTOR
from rankwatch.history.job_report import stories, summary_of
from rankwatch.proto.v1.attempt_pb2 import Attempt, TimeSplit
from rankwatch.proto.v1.step_split_pb2 import StepSplit

MAX_PAUSES_PER_JOB = 16

# Less is a barrier or a broadcast of the start-up.
_TRAINING_SECONDS = 1.0
_STORY_FIELDS = "run", "job", "owner", "launch", "slurm_job", "state", "started_at", "until", "split"


def sample_pace(samples: Samples, sidecar: Sidecar, runs: list[HostRun], labels: dict[str, str]) -> None:
    attempts = sidecar.registry.attempts
    for run in runs:
        # From every host, so that an alert is held back even if the lead is not scraped.
        _sample_standstill(samples, attempts.get(run.incident_key) or Attempt(), run.label)
    oldest_first = sorted(_accounted_here(sidecar), key=lambda each: each.started_at)
    latest = {labels.get(each.run, each.job): each for each in oldest_first}
    names = {each.job for each in latest.values()}
    # Without their lists, which would take long to add up for a job with many attempts.
    brief = (
        Attempt(**{name: getattr(each, name) for name in _STORY_FIELDS})
        for each in attempts
        if each.job in names
    )
    story_of = {each.run: story for story in stories(brief) for each in story}
    for job, attempt in latest.items():
        story = story_of[attempt.run]
        report = summary_of(story)
        _sample_standstill(samples, attempt, job)
        _sample_step(samples, attempt.step_split, job)
        for pause in attempt.pauses[:MAX_PAUSES_PER_JOB]:
            samples.add("job_pause_seconds", pause.seconds, job, pause.errand.name, pause.errand.line)
        samples.put("job_steps", attempt.steps, job)
        if attempt.recent_step_seconds:
            samples.put("job_step_seconds", attempt.recent_step_seconds, job)
        if attempt.last_progress_at:
            samples.put("job_last_progress_timestamp_seconds", attempt.last_progress_at, job)
        samples.put("job_outcome", 1, job, attempt.state)
        samples.put("job_attempts", len(story), job)
        samples.put("job_goodput_ratio", report.goodput, job)
        for part in TimeSplit.DESCRIPTOR.fields_by_name:
            samples.put("job_time_seconds", getattr(report.split, part), job, part)


def _sample_standstill(samples: Samples, attempt: Attempt, job: str) -> None:
    """The reasons for which a healthy job may not communicate."""
    pause, split = attempt.pause, attempt.split
    longest_learnt = max((each.seconds for each in attempt.learnt_waits), default=0.0)
    is_known = 0 < pause.seconds <= LEARNT_FACTOR * longest_learnt
    has_begun = attempt.steps or split.training >= _TRAINING_SECONDS or split.hangs
    samples.put("job_expecting", bool(attempt.expecting), job)
    samples.put("job_suspended", attempt.suspended, job)
    samples.put("job_paused", bool(pause.work) or is_known, job)
    samples.put("job_starting", attempt.state == "running" and not has_begun, job)
    samples.put("job_serving", attempt.serving, job)


def _sample_step(samples: Samples, split: StepSplit, job: str) -> None:
    if not split.HasField("recent"):
        return
    recent = split.recent
    if recent.HasField("input_seconds"):
        samples.put("job_step_part_seconds", recent.input_seconds, job, "input")
    samples.put("job_step_part_seconds", recent.communication_seconds, job, "communication")
    samples.put("job_step_part_seconds", recent.rest_seconds, job, "rest")
    samples.put("job_bound_by", 1, job, recent.bound_by or "unknown")
    for each in recent.communication:
        samples.add("job_exposed_communication_seconds", each.seconds, job, each.group, each.op)


def _accounted_here(sidecar: Sidecar) -> Iterator[Attempt]:
    """One sidecar exports a job's figures: its lead, or without one that of rank 0."""
    keys = set(sidecar.leadership.leads)
    keys |= {run.incident_key for run in sidecar.runs.current() if 0 in run.feeds}
    return (
        attempt for key in keys if (attempt := sidecar.registry.attempts.get(key)) and not attempt.mirrored
    )
