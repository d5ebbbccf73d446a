"""Ranks of another job, which a joint group brings into a snapshot."""

from __future__ import annotations

from collections.abc import Iterable


class ForeignRank(int):
    """A rank of another job. Its value only sets it apart, and it is shown by its own number and job."""

    own: int
    job: str  # empty if it is not watched. `own` is then its place in the group

    def __new__(cls, value: int, own: int, job: str) -> ForeignRank:
        rank = super().__new__(cls, value)
        rank.own, rank.job = own, job
        return rank

    def __str__(self) -> str:
        return f"{self.own} of {self.job or 'the joint group'}"


def by_job(ranks: Iterable[int]) -> dict[str | None, list[int]]:
    """Their own numbers, under None for the job in question."""
    found: dict[str | None, list[int]] = {}
    for rank in sorted(set(ranks)):
        job, own = (rank.job, rank.own) if isinstance(rank, ForeignRank) else (None, rank)
        found.setdefault(job, []).append(own)
    return found
