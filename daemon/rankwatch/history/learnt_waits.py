"""The waits that a job has come back from, which its attempts keep for its later runs."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rankwatch.history.owners import owner_key
from rankwatch.proto.v1.attempt_pb2 import Attempt, LearntWait
from rankwatch.proto.v1.owner_pb2 import Owner

MAX_LEARNT_WAITS = 256  # places, for each job


def learn(known: dict[str, float], places: Iterable[str], seconds: float) -> None:
    for place in places:
        known[place] = max(known.pop(place, 0.0), seconds)
    for place in list(known)[:-MAX_LEARNT_WAITS]:
        del known[place]


def recall(
    known: dict[str, float], attempts: Iterable[Attempt], name: str, slurm_job: str, owner: Owner
) -> None:
    """From the job's latest attempt that has any. Each holds those of the ones before it too."""
    wanted = _identity(name, slurm_job, owner)
    own = (
        each
        for each in attempts
        if each.learnt_waits and _identity(each.job, each.slurm_job, each.owner) == wanted
    )
    if latest := max(own, key=lambda each: each.until, default=None):
        for each in latest.learnt_waits[-MAX_LEARNT_WAITS:]:
            learn(known, [each.place] * (0 < each.seconds < math.inf), each.seconds)


def encode(known: dict[str, float]) -> list[LearntWait]:
    return [LearntWait(place=place, seconds=seconds) for place, seconds in known.items()]


def _identity(name: str, slurm_job: str, owner: Owner) -> object:
    """Each submission to Slurm has its own number in its name."""
    return name.removesuffix(f"-{slurm_job}"), owner_key(owner)
