"""`stuck` of another sort: a group's shutdown has long been waiting for a GPU, whose progress it hides."""

from __future__ import annotations

from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.finding import Finding, Side, Verdict
from rankwatch.daemon.model.snapshot import Operation, Rank
from rankwatch.daemon.wording.stalls import endless_shutdown

# In stall thresholds. A host can be well ahead of its GPU, so a shutdown rightly takes longer than one.
PATIENCE = 6


def check_shutdown(context: CheckContext) -> Verdict:
    """torch itself never times out here."""
    latest = context.horizon - PATIENCE * context.job.stall_after
    held = {
        rank.number: operation
        for rank in context.ranks
        if max(rank.active_at) <= latest and context.hears(rank) and (operation := _draining(rank))
    }
    if not held or context.is_cancelled(context.now):
        return None
    ranks, first = tuple(sorted(held)), held[min(held)]
    return Finding(
        kind="stuck",
        critical=False,
        waiting=ranks,
        focus=first,
        waited_seconds=context.horizon - max(context.job.ranks[ranks[0]].active_at),
        sides=(Side(ranks, first),),
        **endless_shutdown(ranks, first),
    )


def _draining(rank: Rank) -> Operation | None:
    tracks = (track for track in rank.tracks if track.channel.is_nccl and rank.departure is None)
    found = (op for track in tracks for op in track.pending.values() if op.blocking and op.end_hidden)
    return min(found, key=lambda operation: operation.started_at, default=None)
