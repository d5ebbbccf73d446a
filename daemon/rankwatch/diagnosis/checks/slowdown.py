"""`slowdown`: the whole job's steps or requests take longer than they did, and no one rank is the cause."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.checks.straggler import lost_to
from rankwatch.diagnosis.model.pace import Slowing, SlowRequests
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.diagnosis.timing.steps import SLOWER_TO_BEGIN

MIN_SECONDS = 30.0
MIN_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class Slowdown(Finding):
    slowing: Slowing


@dataclass(frozen=True, kw_only=True)
class SlowServer(Finding):
    slowing: SlowRequests


def check_slowdown(job: Job, is_open: bool, has_straggler: bool) -> Finding | None:
    if (slow := job.slow_requests) and slow.requests >= MIN_STEPS and slow.seconds >= MIN_SECONDS:
        found = SlowServer(kind="slowdown", critical=False, lost_seconds=slow.lost_seconds, slowing=slow)
        return None if has_straggler else found
    slowing = job.slowing
    if slowing is None or slowing.steps < MIN_STEPS:
        return None
    if not is_open and not _is_established(slowing):
        return None
    late, pausing = job.lateness, job.pausing
    to_one_rank = max(
        lost_to(late) / late.seconds if late else 0, pausing.caused / pausing.seconds if pausing else 0
    )
    # Waits in few steps that make no straggler are in a call that is there for them, as after evaluating.
    is_by_design = not (is_open or pausing) and late is not None and 2 * late.late_steps < late.steps
    if (has_straggler or is_by_design) and 2 * to_one_rank >= 1 - slowing.before / slowing.now:
        return None
    return Slowdown(
        kind="slowdown", critical=False, lost_seconds=slowing.steps * slowing.extra, slowing=slowing
    )


def _is_established(slowing: Slowing) -> bool:
    is_slow = not slowing.is_easing and slowing.now >= SLOWER_TO_BEGIN * slowing.before
    return is_slow and slowing.steps * slowing.now >= MIN_SECONDS
