"""`failed`, for a checkpoint: a planner or a storage class raised. torch hands the error to every rank."""

from __future__ import annotations

from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.daemon.model.snapshot import CheckpointFailure, Rank
from rankwatch.daemon.wording import phrases
from rankwatch.proto.text import name_ranks, sentence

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
    error, who = first.exception, "every rank" if everywhere else name_ranks(ranks)
    return Finding(
        kind="failed",
        # Trying to load a checkpoint that is not there yet is how many jobs begin.
        critical=fatal or not (everywhere and first.operation == "load"),
        final=True,
        culprits=() if everywhere else ranks,
        summary=sentence(
            f"the checkpoint {first.operation} failed on {who} in phase {first.phase}:"
            f" {error.type}: {phrases.quote(error.text)}"
        ),
        points_at="code" if error.call_site else "neither",
        advice=_advice(first, who),
    )


def _left_over_it(rank: Rank, at: float) -> bool:
    departure = rank.departure
    exception = departure and departure.exception
    return bool(departure and exception and -_SPREAD_SECONDS <= departure.left_at - at <= _FATAL_SECONDS)


def _advice(failure: CheckpointFailure, who: str) -> str:
    lost = " This checkpoint is incomplete, so keep the one before it." if failure.operation == "save" else ""
    if site := failure.exception.call_site:
        return f"Fix the {failure.exception.type} at {site}.{lost}"
    return f"Check the path, space and permissions of the storage on {who}, and the state dict.{lost}"
