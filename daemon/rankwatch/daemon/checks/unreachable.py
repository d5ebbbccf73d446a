"""`unreachable`: a host's sidecar or a rank's relay went silent, which is not the same as a dead rank."""

from __future__ import annotations

from rankwatch.daemon.checks.context import RELAY_LAG, CheckContext
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Side, Verdict
from rankwatch.daemon.model.snapshot import Rank
from rankwatch.proto.limits import FLOWING_BATCH_SECONDS
from rankwatch.proto.text import count, name_ranks

# With some ranks silent, these would only be guesses at why.
_GUESSES = ("absent", "stuck", "failed")
_BETWEEN_REPORTS_SECONDS = FLOWING_BATCH_SECONDS + RELAY_LAG


def check_unreachable(context: CheckContext, otherwise: Verdict) -> Verdict:
    """`otherwise` is the verdict of the other checks, which stands if it names a culprit."""
    job = context.job
    silent = [rank for rank in context.ranks if not context.hears(rank) and rank.departure is None]
    if not silent or (
        isinstance(otherwise, Finding) and (otherwise.culprits or otherwise.kind not in _GUESSES)
    ):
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
    numbers, hosts = (
        tuple(sorted(rank.number for rank in lost)),
        sorted({rank.placement.host for rank in lost}),
    )
    where = hosts[0] if len(hosts) == 1 else count(len(hosts), "host")
    whole_hosts = {rank.number for rank in heard if rank.placement.host in hosts}.issubset(numbers)
    relays_died = all(rank.relay_lost for rank in lost)
    held = otherwise.waiting if isinstance(otherwise, Finding) else ()
    effect = f", and {count(len(held), 'rank')} cannot go on" if held else ", while the job runs on"
    effect = "" if otherwise is UNDECIDED else effect
    return Finding(
        kind="unreachable",
        critical=isinstance(otherwise, Finding),
        waiting=held,
        summary=f"Nothing is heard from {name_ranks(numbers)} on {where}{effect}.",
        points_at="hardware" if held and whole_hosts and not relays_died else "neither",
        advice=f"Check that {where} is up and on the network, and that its sidecar runs."
        if whole_hosts and not relays_died
        else f"The relay of {name_ranks(numbers)} was killed or is frozen, so no fault there can be seen.",
        sides=(Side(numbers),),
    )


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


def lead_unreachable(address: str, problem: str, critical: bool) -> Finding:
    return Finding(
        kind="unreachable",
        critical=critical,
        summary=f"The job's lead sidecar at {address} does not answer, so only this host is checked.",
        advice="Check that its host is up, that its sidecar runs, and that its port for peers is open.",
        notes=(f"The last try: {problem}",) if problem else (),
    )
