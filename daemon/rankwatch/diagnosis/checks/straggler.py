"""`straggler`: one rank costs training much of its time, and not because it waited itself."""

from __future__ import annotations

from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.model.pace import Lateness
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.present.wording import pace as wording

MIN_SECONDS = 10.0
MIN_STEPS = 8
# Shares of the time. The lower one keeps an incident from opening and closing by turns.
COST_TO_OPEN = 0.10
COST_TO_STAY = 0.07


def check_straggler(job: Job, already_named: tuple[int, ...] = ()) -> Finding | None:
    def costs_enough(rank: int, lost: float, seconds: float) -> bool:
        return seconds >= MIN_SECONDS and lost / seconds >= (
            COST_TO_STAY if rank in already_named else COST_TO_OPEN
        )

    late, pausing = job.lateness, job.pausing
    if late and _is_usual(late) and costs_enough(late.rank, lost_to(late), late.seconds):
        rank, waiting, words = late.rank, late.waiting, wording.straggler(late, lost_to(late))
    elif pausing and costs_enough(pausing.rank, pausing.caused, pausing.seconds):
        rank, waiting, words = pausing.rank, pausing.waiting, wording.pauses(pausing)
    else:
        return None
    return Finding(kind="straggler", critical=False, culprits=(rank,), waiting=waiting, **words)


def lost_to(late: Lateness) -> float:
    """Ranks that hand work to each other, or take turns being slow, all wait alike."""
    return min(late.caused, late.usual_wait - late.own_wait)


def _is_usual(late: Lateness) -> bool:
    """It is late in most steps, and no single pause makes up the cost."""
    return late.steps >= MIN_STEPS and 2 * late.late_steps > late.steps and 2 * late.longest < late.caused
