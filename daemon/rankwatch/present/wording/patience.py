"""Waits that may be normal: how to mark one, how long is left, and what has been learnt of it."""

from __future__ import annotations

import math

from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.checks.stalls.absent import Absent
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.present.text import duration


def how_to_mark(finding: Finding, job: Job) -> str:
    ranks = filter(None, map(job.ranks.get, finding.named))
    if spell := next((rank.activity.overrun for rank in ranks if rank.activity.overrun), None):
        return f'If "{spell.label}" may take this long, raise the `up_to` of its expected().'
    advice = 'If the wait is by design, mark it: `with rankwatch.hooks.expected("what", up_to="10m"):`.'
    call = finding.focus and finding.focus.signature
    serves = any(rank.activity.serves for rank in job.ranks.values())
    may_serve = not (job.steps or serves) and (not call or call.hands_out)
    return advice + " For a server that waits for requests, set RANKWATCH_WORKLOAD=serving." * may_serve


def time_left(finding: Finding) -> str:
    """A clause for ranks that still work. It is coarse, so that a summary does not change every second."""
    if not finding.is_for_work or not isinstance(finding, Absent):
        return ""
    if finding.gave_up:
        return "; the timeout is too short for that work" * finding.timed_out
    seconds = finding.seconds_to_timeout
    if seconds is None or seconds <= 0:
        return ""
    unit = 60 if seconds > 120 else 10
    return (
        f"; unless that work ends, the job will time out within {duration(math.ceil(seconds / unit) * unit)}"
    )


def learnt(limit_seconds: float) -> str:
    return f"The same wait opens no further incident until it lasts {duration(limit_seconds)}."
