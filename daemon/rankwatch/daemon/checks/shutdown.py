"""`stuck` of another sort: a group's shutdown has long been waiting for a GPU, whose progress it hides."""

from __future__ import annotations

from rankwatch.daemon.checks import phrases
from rankwatch.daemon.checks.finding import Finding, Side, Verdict
from rankwatch.daemon.checks.moment import Moment
from rankwatch.daemon.snapshot import Operation, Rank
from rankwatch.proto.text import sentence

# In stall thresholds. A host can be well ahead of its GPU, so a shutdown rightly takes longer than one.
PATIENCE = 6


def check_shutdown(moment: Moment) -> Verdict:
    """torch itself never times out here."""
    latest = moment.horizon - PATIENCE * moment.job.stall_after
    held = {
        rank.number: operation
        for rank in moment.ranks
        if max(rank.active_at) <= latest and moment.hears(rank) and (operation := _draining(rank))
    }
    if not held or moment.is_cancelled(moment.now):
        return None
    ranks, first = tuple(sorted(held)), held[min(held)]
    return Finding(
        kind="stuck",
        critical=False,
        summary=sentence(
            f"{phrases.subject(ranks, 'waits', 'wait')} in destroy_process_group for GPU work that does not"
            f" finish, from the {phrases.waited_in(first)} on"
        ),
        advice="Call torch.cuda.synchronize() before destroy_process_group, during which torch does not show"
        " how far a GPU has got. If the work is only slow, this closes by itself.",
        waiting=ranks,
        focus=first,
        waited_seconds=moment.horizon - max(moment.job.ranks[ranks[0]].active_at),
        sides=(Side(ranks, first),),
    )


def _draining(rank: Rank) -> Operation | None:
    tracks = (track for track in rank.tracks if track.channel.is_nccl and rank.departure is None)
    found = (op for track in tracks for op in track.pending.values() if op.blocking and op.end_hidden)
    return min(found, key=lambda operation: operation.started_at, default=None)
