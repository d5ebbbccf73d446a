"""Follows long waits to where they end: a rank (`absent`), a cycle (`deadlock`) or an operation (`stuck`)."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.diagnosis.checks.clusters import clusters_of, is_long
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.diagnosis.checks.stalls.absent import find_absent, find_unheard
from rankwatch.diagnosis.checks.stalls.deadlock import find_deadlock
from rankwatch.diagnosis.checks.stalls.stall import Stall, has_stalled
from rankwatch.diagnosis.checks.stalls.stuck import find_stuck
from rankwatch.diagnosis.checks.stalls.unreached import find_unreached
from rankwatch.diagnosis.checks.stalls.wait_graph import WaitGraph
from rankwatch.diagnosis.checks.waits import Wait, left_behind, may_have_waited, waits_of
from rankwatch.diagnosis.model.departures import SETTLING_SECONDS
from rankwatch.diagnosis.model.snapshot import NEVER

# Of a job whose stalls are more than this, all are taken to have one cause.
MAX_SEPARATE_STALLS = 4


@dataclass(frozen=True, kw_only=True)
class SeveralEnds(Finding):
    """The ends of one stall are one incident."""

    parts: tuple[Finding, ...]


def check_stalls(context: CheckContext) -> Verdict:
    if not any(may_have_waited(context, rank, context.job.stall_after) for rank in context.ranks):
        return None
    waits = {rank.number: waits_of(context, rank) for rank in context.ranks if context.hears(rank)}
    if not any(has_stalled(context, wait) for own in waits.values() for wait in own):
        return None
    if any(context.horizon < (rank.stop_signal_at or NEVER) + SETTLING_SECONDS for rank in context.ranks):
        return UNDECIDED  # the whole job may be being cancelled
    followed = {number: _worth_following(context, number, own) for number, own in waits.items()}
    stalled = [wait for own in followed.values() for wait in own if has_stalled(context, wait)]
    if not stalled:
        return UNDECIDED
    graph, verdicts = WaitGraph(context, followed), []
    for separate in _separate(context, followed, stalled):
        verdicts.append(_what_it_ends_in(Stall(context, graph, separate)))
        if isinstance(verdicts[-1], Finding):
            return verdicts[-1]
    return UNDECIDED if UNDECIDED in verdicts else None


def _separate(
    context: CheckContext, followed: dict[int, list[Wait]], stalled: list[Wait]
) -> list[list[Wait]]:
    """The oldest first. Those that began at one line within a threshold are one, as when storage hangs."""
    if not context.job.coverage.order or len({wait.operation.channel for wait in stalled}) == 1:
        return [stalled]
    clusters = clusters_of(context, (wait for own in followed.values() for wait in own))
    by_cluster: dict[frozenset[int], list[Wait]] = {}
    for wait in sorted(stalled, key=lambda wait: wait.since):
        by_cluster.setdefault(clusters[wait.operation.rank], []).append(wait)
    stalls: list[list[Wait]] = []
    for waits in by_cluster.values():
        alike = (each for each in stalls if _began_alike(context, each[0], waits[0]))
        if earlier := next(alike, None):
            earlier += waits
        elif len(stalls) < MAX_SEPARATE_STALLS:
            stalls.append(waits)
        else:
            return [stalled]
    return stalls


def _began_alike(context: CheckContext, first: Wait, second: Wait) -> bool:
    paths = {wait.operation.signature and wait.operation.signature.path for wait in (first, second)}
    return len(paths) == 1 and second.since - first.since < context.job.stall_after


def _worth_following(context: CheckContext, number: int, waits: list[Wait]) -> list[Wait]:
    waits = [wait for wait in waits if is_long(context, wait)]
    # Whatever it seems to wait in, a rank that is behind what its peers finished waits for nobody.
    if waits and (behind := left_behind(context.job.ranks[number])):
        return [Wait(behind, behind.started_at, until=waits[0].until)]
    return waits


def _what_it_ends_in(stall: Stall) -> Verdict:
    absent, stuck, unreached = find_absent(stall), find_stuck(stall), find_unreached(stall)
    # No culprit elsewhere explains those that are left behind, even if they are only suspects.
    named = [each for each in (unreached, stuck, absent) if each and (each.culprits or each is stuck)]
    if named := [each for each in named if each.named]:
        return _together(named) if len(named) > 1 else named[0]
    if finding := absent or find_deadlock(stall) or unreached or stuck or find_unheard(stall):
        return finding
    # The ranks at the ends are moving, or have only just begun to wait. After a timeout, `failed` reports it.
    return None if stall.gave_up else UNDECIDED


def _together(parts: list[Finding]) -> Finding:
    first, culprits = parts[0], {number for each in parts for number in each.culprits}
    suspects = {number for each in parts for number in each.suspects} - culprits
    return SeveralEnds(
        kind=first.kind,
        critical=first.critical,
        final=first.final,
        focus=first.focus,
        waited_seconds=first.waited_seconds,
        culprits=tuple(sorted(culprits)),
        suspects=tuple(sorted(suspects)),
        waiting=tuple(sorted({number for each in parts for number in each.waiting} - culprits - suspects)),
        sides=tuple(side for each in parts for side in each.sides),
        chain=tuple(dict.fromkeys(link for each in parts for link in each.chain)),
        parts=tuple(parts),
    )
