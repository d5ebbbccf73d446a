"""`stuck` of other sorts: work on GPUs does not finish, and no rank can be seen to hold up another."""

from __future__ import annotations

from collections.abc import Callable

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Finding, Side, Verdict
from rankwatch.diagnosis.checks.patience import place_of_call
from rankwatch.diagnosis.checks.waits import is_unreached
from rankwatch.diagnosis.model.snapshot import Operation, Rank

Test = Callable[[Operation], bool]


class EndlessReplay(Finding):
    """Of a CUDA graph."""


class EndlessShutdown(Finding):
    """Ranks wait in destroy_process_group for their GPUs."""


class NobodyReaches(Finding):
    """GPUs are in work before an operation, in which no other GPU waits."""


def _is_draining(operation: Operation) -> bool:
    """torch itself never times out in a group's shutdown, nor shows how far the GPU has got."""
    return operation.blocking and operation.end_hidden


def _is_in_a_replay(operation: Operation) -> bool:
    return bool(operation.reached and operation.signature and operation.signature.captured)


# With how many stall thresholds each may take. A host can be far ahead of its GPU, and a graph is a whole
# step.
_SORTS: tuple[tuple[Test, int, type[Finding]], ...] = (
    (_is_in_a_replay, 3, EndlessReplay),
    (_is_draining, 6, EndlessShutdown),
    (is_unreached, 3, NobodyReaches),
)


def check_gpu_work(context: CheckContext) -> Verdict:
    for test, patience, sort in _SORTS:
        shortest = patience * context.job.stall_after
        held = {
            rank.number: operation
            for rank in context.ranks
            if _inactive_seconds(context, rank) >= shortest
            and context.hears(rank)
            and (operation := _oldest(rank, test))
        }
        if held:
            ranks, first = tuple(sorted(held)), held[min(held)]
            return sort(
                kind="stuck",
                critical=False,
                waiting=ranks,
                focus=first,
                waited_seconds=_inactive_seconds(context, context.job.ranks[ranks[0]]),
                sides=(Side(ranks, first),),
                places=(place_of_call(sort, first),),
            )
    return None


def _inactive_seconds(context: CheckContext, rank: Rank) -> float:
    return rank.activity.running_seconds(max(rank.active_at), context.horizon)


def _oldest(rank: Rank, test: Test) -> Operation | None:
    tracks = (track for track in rank.tracks if track.channel.is_nccl and rank.departure is None)
    found = (op for track in tracks for op in track.pending.values() if test(op))
    return min(found, key=lambda operation: operation.started_at, default=None)
