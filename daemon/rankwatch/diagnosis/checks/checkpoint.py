"""`failed`, where a checkpoint's planner or storage raised, and the phase in which other faults came."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.contained import neighbour_doubts
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.doubt import blame
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.snapshot import CheckpointFailure, Job, Rank

# A job that catches the error and trains on has it reported for this long.
_REPORTED_SECONDS = 5.0
# Ranks that leave this soon after it leave because of it.
_FATAL_SECONDS = 30.0
# Ranks learn of the failure within this time of each other.
_SPREAD_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class CheckpointFailed(Finding):
    """torch hands the error to every rank."""

    failure: CheckpointFailure  # of the lowest rank
    everywhere: bool  # then nobody is named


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
    first, everywhere = failures[min(failures)], len(failures) == context.job.world_size > 1
    return CheckpointFailed(
        kind="failed",
        # Trying to load a checkpoint that is not there yet is how many jobs begin.
        critical=fatal or not (everywhere and first.operation == "load"),
        final=True,
        points_at="code" if first.exception.call_site else "neither",
        failure=first,
        everywhere=everywhere,
        **blame(neighbour_doubts(context.job, () if everywhere else failures)),
    )


def phase_at(finding: Finding, job: Job) -> str:
    """Such as "save:write": of a checkpoint that a named rank is in, or that made one of the calls."""
    if isinstance(finding, CheckpointFailed):
        return ""
    # A job runs on from a mismatch, so where its ranks are by now says little.
    named = () if finding.kind == "mismatch" else filter(None, map(job.ranks.get, finding.named))
    under_way = (f"{each.operation}:{each.phase}" for rank in named for each in rank.checkpoints.values())
    return next(under_way, "") or next(
        filter(None, (call.checkpoint_phase for call in calls_of(finding))), ""
    )


def calls_of(finding: Finding) -> list[Signature]:
    return [side.operation.signature for side in finding.sides if side.operation and side.operation.signature]


def _left_over_it(rank: Rank, at: float) -> bool:
    departure = rank.departure
    exception = departure and departure.exception
    return bool(departure and exception and -_SPREAD_SECONDS <= departure.left_at - at <= _FATAL_SECONDS)
