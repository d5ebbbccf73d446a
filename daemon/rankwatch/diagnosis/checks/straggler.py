"""`straggler`: one rank costs training much of its time, and not because it waited itself."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.model.pace import Lateness, Pausing
from rankwatch.diagnosis.model.snapshot import Job

MIN_SECONDS = 10.0
MIN_STEPS = 8
# Shares of the time. The lower one keeps an incident from opening and closing by turns.
COST_TO_OPEN = 0.10
COST_TO_STAY = 0.07


@dataclass(frozen=True, kw_only=True)
class Straggler(Finding):
    measured: Lateness | Pausing  # of late
    lasted_seconds: float = 0.0  # in all, in which the job lost `lost_seconds`


def check_straggler(job: Job, already_named: tuple[int, ...] = ()) -> Straggler | None:
    def costs_enough(rank: int, lost: float, seconds: float) -> bool:
        return seconds >= MIN_SECONDS and lost / seconds >= (
            COST_TO_STAY if rank in already_named else COST_TO_OPEN
        )

    late, pausing = job.lateness, job.pausing
    if late and _is_usual(late) and costs_enough(late.rank, lost_to(late), late.seconds):
        measured: Lateness | Pausing = late
    elif pausing and costs_enough(pausing.rank, pausing.caused, pausing.seconds):
        measured = pausing
    else:
        return None
    return Straggler(
        kind="straggler",
        critical=False,
        culprits=(measured.rank,),
        waiting=measured.waiting,
        measured=measured,
    )


def lost_to(late: Lateness) -> float:
    """Ranks that hand work to each other, or take turns being slow, all wait alike."""
    return min(late.caused, late.usual_wait - late.own_wait)


def _is_usual(late: Lateness) -> bool:
    """It is late in most steps, and no single pause makes up the cost."""
    return late.steps >= MIN_STEPS and 2 * late.late_steps > late.steps and 2 * late.longest < late.caused
