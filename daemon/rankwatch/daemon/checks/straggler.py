"""`straggler`: one rank is the cause of the waiting in most steps, and not because it waited itself."""

from __future__ import annotations

from rankwatch.daemon.checks.finding import Finding
from rankwatch.daemon.model.snapshot import Job
from rankwatch.daemon.wording.straggler import straggler

MIN_SECONDS = 10.0
MIN_STEPS = 8
# Shares of the step. The lower one keeps an incident from opening and closing by turns.
COST_TO_OPEN = 0.10
COST_TO_STAY = 0.07


def check_straggler(job: Job, already_named: tuple[int, ...] = ()) -> Finding | None:
    late = job.lateness
    if (
        late is None
        or late.seconds < MIN_SECONDS
        or late.steps < MIN_STEPS
        or 2 * late.late_steps <= late.steps
    ):
        return None
    # Ranks that hand work to each other, or take turns being slow, all wait alike.
    lost = min(late.caused, late.usual_wait - late.own_wait)
    share = lost / late.seconds
    if share < (COST_TO_STAY if late.rank in already_named else COST_TO_OPEN):
        return None
    return Finding(
        kind="straggler", critical=False, culprits=(late.rank,), waiting=late.waiting, **straggler(late, lost)
    )
