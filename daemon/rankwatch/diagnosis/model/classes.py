"""In a very large job, a rank that is examined stands for the others that do the same."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from rankwatch.diagnosis.model.snapshot import Job, Operation


def ranks_in(operations: Iterable[Operation]) -> tuple[int, ...]:
    """Sorted: their own ranks, and those that they stand for."""
    found = set()
    for operation in operations:
        found.add(operation.rank)
        if sample := operation.channel.sample:
            found.update(sample.alike.get((operation.rank, operation.sequence), ()))
    return tuple(sorted(found))


def count_in(operations: Collection[Operation]) -> int:
    """The same as a number, for operations of distinct ranks."""
    samples = ((op, op.channel.sample) for op in operations)
    return len(operations) + sum(
        len(each.alike.get((op.rank, op.sequence), ())) for op, each in samples if each
    )


def with_followers(job: Job, numbers: Collection[int]) -> set[int]:
    followers = job.followers or {}
    return set(itertools.chain(numbers, *(followers[number] for number in followers if number in numbers)))
