"""Small pieces of text that every process writes and reads the same way. Standard library only."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

_UNIT_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0, "": 1.0}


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


def printable(text: str, limit: int) -> str:
    """One line of at most `limit` characters, with nothing that a terminal or a log would act on."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def parse_duration(text: str) -> float:
    """Seconds in a text such as `500ms`, `10s`, `5m`, `1h` or `2.5`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d|)", text.strip())
    if not match or not math.isfinite(seconds := float(match[1]) * _UNIT_SECONDS[match[2]]):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 10s or 5m")
    return seconds


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def step_time(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.2f} s" if seconds < 10 else duration(seconds)


def ranges(ranks: Iterable[int], limit: int = 8) -> str:
    """Ranks as `0-4,6-7`, with at most `limit` ranges for each job."""
    return " and ".join(
        _ranges(own, limit) + ("" if job is None else f" of {job or 'the joint group'}")
        for job, own in by_job(ranks).items()
    )


def _ranges(ranks: Iterable[int], limit: int) -> str:
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    shown = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:limit])
    hidden = sum(high - low + 1 for low, high in spans[limit:])
    return f"{shown} and {hidden} more" if hidden else shown


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 5` or `ranks 0-4,6`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {ranges(distinct)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?", "…")) else ".")


def size(number_of_bytes: int) -> str:
    mebibytes = number_of_bytes / 2**20
    return f"{mebibytes:.0f} MiB" if mebibytes < 1_000 else f"{mebibytes / 1024:,.1f} GiB"
