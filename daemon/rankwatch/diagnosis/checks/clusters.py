"""Sets of ranks that are tied together by waits. What happens in one cannot hold up another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from networkx.utils import UnionFind

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.waits import Wait, may_have_waited, may_wait_unseen, waits_of

# Waits shorter than this share of the stall threshold are ordinary, and are not followed.
SHORT_WAIT = 0.25


def is_long(context: CheckContext, wait: Wait) -> bool:
    return wait.until is not None or wait.seconds(context.horizon) >= SHORT_WAIT * context.job.stall_after


def long_waits(context: CheckContext) -> Iterator[Wait]:
    shortest = SHORT_WAIT * context.job.stall_after
    for rank in context.ranks:
        if may_have_waited(context, rank, shortest):
            yield from (wait for wait in waits_of(context, rank) if is_long(context, wait))


def clusters_of(context: CheckContext, waits: Iterable[Wait]) -> Mapping[int, frozenset[int]]:
    """By rank. All members of a channel count as tied, whatever each of them does."""
    channels = {wait.operation.channel for wait in waits}
    for rank in context.ranks:
        if may_wait_unseen(context, rank):
            channels.update(track.channel for track in rank.tracks)
    ties: UnionFind[int] = UnionFind()
    for channel in channels:
        ties.union(*channel.examined)
    return {number: cluster for cluster in map(frozenset, ties.to_sets()) for number in cluster}


def closure(numbers: Iterable[int], clusters: Mapping[int, frozenset[int]]) -> set[int]:
    found: set[int] = set()
    for number in numbers:
        if number not in found:
            found.update(clusters.get(number, (number,)))
    return found
