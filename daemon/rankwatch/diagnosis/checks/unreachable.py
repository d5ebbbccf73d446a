"""`unreachable`: a host's sidecar or a rank's relay went silent, which is not the same as a dead rank."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.common.limits import FLOWING_BATCH_SECONDS
from rankwatch.diagnosis.checks.clusters import long_waits
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import UNDECIDED, Finding, Side, Verdict
from rankwatch.diagnosis.checks.stalls.stall import has_stalled
from rankwatch.diagnosis.model.departures import RELAY_LAG
from rankwatch.diagnosis.model.snapshot import Rank

_BETWEEN_REPORTS_SECONDS = FLOWING_BATCH_SECONDS + RELAY_LAG


@dataclass(frozen=True, kw_only=True)
class Silence(Finding):
    """Its side has the silent ranks."""

    hosts: frozenset[str]
    of_whole_hosts: bool
    is_effect_known: bool  # whether ranks wait because of it


@dataclass(frozen=True, kw_only=True)
class SilentLead(Finding):
    address: str
    problem: str  # with the last try
    refuses: bool


def check_unreachable(context: CheckContext, otherwise: Verdict) -> Verdict:
    """`otherwise` is the verdict of the other checks, which may be due to the silence."""
    job = context.job
    silent = [rank for rank in context.ranks if not context.hears(rank) and rank.departure is None]
    if not silent:
        return otherwise
    heard = [rank for rank in context.ranks if context.hears(rank)]
    # A job that is killed whole, or that ends, takes its relays and sidecars with it.
    lives_on = any(rank.departure is None and rank.stop_signal_at is None for rank in heard) or context.errors
    if not lives_on or context.is_cancelled(context.now):
        return None
    patience = max(job.stall_after, job.silent_after)
    lost = [
        r for r in silent if context.now - max(r.heard_until, r.joined_at, job.listening_since) >= patience
    ]
    if not lost:
        return None if otherwise is None else UNDECIDED
    lost = _with_those_cut_off_together(context, lost)
    numbers, hosts = {rank.number for rank in lost}, {rank.placement.host for rank in lost}
    whole_hosts = numbers.issuperset(rank.number for rank in heard if rank.placement.host in hosts)
    whole_hosts = whole_hosts and not all(rank.relay_lost for rank in lost)
    held = otherwise.waiting if isinstance(otherwise, Finding) else ()
    return Silence(
        kind="unreachable",
        critical=isinstance(otherwise, Finding),
        waiting=held,
        waited_seconds=_longest_wait(context) if otherwise else 0.0,
        sides=(Side(tuple(sorted(numbers))),),
        hosts=frozenset(hosts),
        of_whole_hosts=whole_hosts,
        is_effect_known=otherwise is not UNDECIDED,
    )


def _longest_wait(context: CheckContext) -> float:
    """Of those who are heard. That time is a hang, whoever is at fault."""
    waits = (wait for wait in long_waits(context) if context.hears(wait.operation.track.rank))
    return max((wait.seconds(context.horizon) for wait in waits if has_stalled(context, wait)), default=0.0)


def _with_those_cut_off_together(context: CheckContext, lost: list[Rank]) -> list[Rank]:
    """The relays of a host report at different moments, so they do not pass the threshold at the same one."""
    last = {rank.placement.host: rank.heard_until for rank in sorted(lost, key=lambda rank: rank.heard_until)}
    return [
        rank
        for rank in context.ranks
        if rank.departure is None
        and rank.placement.host in last
        and rank.heard_until <= last[rank.placement.host] + _BETWEEN_REPORTS_SECONDS
    ]


def lead_unreachable(address: str, problem: str, refuses: bool, critical: bool) -> Finding:
    return SilentLead(
        kind="unreachable", critical=critical, address=address, problem=problem, refuses=refuses
    )
