"""`failed`, for a checkpoint: a planner or a storage class raised. torch hands the error to every rank."""

from __future__ import annotations

from rankwatch.diagnosis.checks.contained import may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.diagnosis.model.snapshot import Rank
from rankwatch.present.wording.failed import checkpoint_failed

# A job that catches the error and trains on has it reported for this long.
_REPORTED_SECONDS = 5.0
# Ranks that leave this soon after it leave because of it.
_FATAL_SECONDS = 30.0
# Ranks learn of the failure within this time of each other.
_SPREAD_SECONDS = 0.5


def check_checkpoint(context: CheckContext) -> Verdict:
    failures = {rank.number: rank.checkpoint_failure for rank in context.ranks if rank.checkpoint_failure}
    if not failures:
        return None
    latest = max(failure.at for failure in failures.values())
    fatal = any(_left_over_it(rank, latest) for rank in context.ranks)
    if not fatal and context.now - latest > _REPORTED_SECONDS:
        return None
    failures = {n: failure for n, failure in failures.items() if failure.at >= latest - _REPORTED_SECONDS}
    if context.horizon < min(failure.at for failure in failures.values()) + _SPREAD_SECONDS:
        return UNDECIDED
    ranks, first = tuple(sorted(failures)), failures[min(failures)]
    everywhere = len(ranks) == context.job.world_size > 1
    named = () if everywhere else ranks
    culprits = tuple(number for number in named if not may_be_a_neighbours_victim(context.job.ranks[number]))
    return Finding(
        kind="failed",
        # Trying to load a checkpoint that is not there yet is how many jobs begin.
        critical=fatal or not (everywhere and first.operation == "load"),
        final=True,
        culprits=culprits,
        suspects=() if culprits else named,
        in_checkpoint_code=True,
        **checkpoint_failed(first, ranks, everywhere),
    )


def _left_over_it(rank: Rank, at: float) -> bool:
    departure = rank.departure
    exception = departure and departure.exception
    return bool(departure and exception and -_SPREAD_SECONDS <= departure.left_at - at <= _FATAL_SECONDS)
