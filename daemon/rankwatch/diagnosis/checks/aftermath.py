"""Which ranks a fault accounts for. Whatever then befalls them is evidence, and no fault of its own.

They are those that it names, and those that share a group with them in which someone has long waited. A
mismatch in making groups accounts for the whole job.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator, Sequence

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.checks.clusters import closure, clusters_of, long_waits
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.checks.waits import Wait
from rankwatch.diagnosis.model.departures import (
    RELAY_LAG,
    SETTLING_SECONDS,
    TEARDOWN_SECONDS,
    was_told_to_stop,
)
from rankwatch.diagnosis.model.snapshot import Operation, Rank, State

# A rank that still communicates this long after another has left does not depend on it.
_UNAFFECTED_SECONDS = 0.5


def without(context: CheckContext, finding: Finding) -> CheckContext:
    """The context in which to look for further faults."""
    job, focus, mismatched = context.job, finding.focus, context.mismatched
    is_mismatch = policy_of(finding.kind).corrupts_results
    if (is_mismatch and (focus is None or focus.channel.is_setup)) or (
        finding.involved.issuperset(job.ranks) and not is_mismatch
    ):
        return CheckContext(job, context.now, frozenset(job.ranks))
    waits = list(long_waits(context))
    clusters = clusters_of(context, waits)
    if is_mismatch and focus:
        explained, mismatched = (
            closure(_hit_by_mismatch(context, focus, waits), clusters),
            mismatched | {focus.channel},
        )
    else:
        explained = closure(finding.involved, clusters) or set(job.ranks)
    broken_at = min(
        (_broken_at(context, rank) for rank in context.ranks if rank.number in explained), default=math.inf
    )
    if broken_at < math.inf:  # a launcher then ends the rest of the job
        rest = [rank for rank in context.ranks if rank.number not in explained]
        apart = closure((r.number for r in rest if _left_by_itself(context, r, broken_at)), clusters)
        ended = (r.number for r in rest if r.number not in apart and _ended_after(context, r, broken_at))
        explained |= closure(ended, clusters)
    return CheckContext(job, context.now, context.explained | explained, mismatched)


def _hit_by_mismatch(context: CheckContext, focus: Operation, waits: Sequence[Wait]) -> Iterator[int]:
    channel = focus.channel
    operations = [op for track in channel.tracks.values() if (op := track.operation(focus.sequence))]
    # From one place and step, only the arguments differed, so what follows still pairs up rightly.
    in_step = len({(op.signature and op.signature.path, op.step) for op in operations}) == 1
    held = (wait.operation for wait in waits if wait.operation.channel is channel)
    if any(op.sequence <= focus.sequence or not in_step for op in held):
        yield from channel.examined
    # A rank that raises this soon may have choked on the results.
    latest = max((op.started_at for op in operations), default=focus.started_at) + SETTLING_SECONDS
    for operation in operations:
        rank = context.job.ranks[operation.rank]
        was_killed = rank.departure and rank.departure.exit_status == -signal.SIGKILL
        error = context.errors.get(rank.number)
        lost_a_peer = error and error.failure.code.comes_from_elsewhere
        left_soon = _broken_at(context, rank) <= latest and not was_killed and not lost_a_peer
        if left_soon or operation.state in (State.PENDING, State.FAILED):
            yield operation.rank


def _broken_at(context: CheckContext, rank: Rank) -> float:
    error = context.errors.get(rank.number)
    failed_at = error.at if error and not rank.recovered else math.inf
    return min(failed_at, rank.departure.left_at if rank.departure else math.inf)


def _left_by_itself(context: CheckContext, rank: Rank, broken_at: float) -> bool:
    departure = rank.departure
    if departure is None or was_told_to_stop(rank) or rank.number in context.errors:
        return False
    return max(rank.active_at) > broken_at + (TEARDOWN_SECONDS if departure.vanished else _UNAFFECTED_SECONDS)


def _ended_after(context: CheckContext, rank: Rank, broken_at: float) -> bool:
    error = context.errors.get(rank.number)
    if error and error.operation and error.failure.code is FailureCode.TIMEOUT:
        return False  # it had been waiting since long before
    signalled = rank.stop_signal_at is not None and rank.stop_signal_at >= broken_at - RELAY_LAG
    return signalled or _broken_at(context, rank) < math.inf or not context.hears(rank)
