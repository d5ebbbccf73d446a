"""Waits that the job has marked as normal. That excuses only a late rank, and not a cycle of waits."""

from __future__ import annotations

from collections.abc import Collection

from rankwatch.diagnosis.checks.stalls.stall import Stall


def expected_among(stall: Stall, late: Collection[int]) -> set[int]:
    """The mark is the late rank's own. If none of them has one, it may be that of all who wait for it."""
    job = stall.context.job

    def is_marked(number: int) -> bool:
        rank = job.ranks[number]
        is_there = not rank.stopped and rank.departure is None and stall.context.hears(rank)
        return is_there and rank.activity.is_expected_to_be_late(stall.judged_at, grace=job.stall_after)

    if stall.gave_up or not any(rank.activity.spells for rank in stall.context.ranks):
        return set()
    if own := set(filter(is_marked, late)):
        return own
    points = {point for number in late for point in stall.graph.awaiting(number)}
    marked = {point for point in points if all(map(is_marked, point.waits))}
    return {
        number
        for number in late
        if not job.ranks[number].stopped and marked.issuperset(stall.graph.awaiting(number))
    }


def has_overrun(stall: Stall, number: int) -> bool:
    """A limit that the job has set stands, whether the late rank works or not."""
    marked = number, *(waiter for point in stall.graph.awaiting(number) for waiter in list(point.waits)[:1])
    spells = (stall.context.job.ranks[each].activity.overrun for each in marked)
    return any(spell and spell.limit_at < stall.judged_at for spell in spells)
