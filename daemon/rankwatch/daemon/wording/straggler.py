"""A rank that holds the others up in most steps."""

from __future__ import annotations

from rankwatch.daemon.model.snapshot import Lateness
from rankwatch.daemon.wording.words import Words


def straggler(late: Lateness, lost_seconds: float) -> Words:
    lost_ms, step_ms = 1000 * lost_seconds / late.steps, 1000 * late.seconds / late.steps
    return Words(
        summary=f"Rank {late.rank} holds the others up by {lost_ms:,.0f} ms in each step"
        f" of {step_ms:,.0f} ms, which costs {lost_seconds / late.seconds:.0%} of the job's time.",
        advice=f"Compare rank {late.rank} with the others: its GPU's clocks and temperature, the load on its"
        " host, its input, and whether it is given more work.",
        notes=(f"It was the cause in {late.late_steps:,} of {late.steps:,} steps, in {late.seconds:.0f} s.",),
    )
