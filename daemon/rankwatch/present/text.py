"""Numbers, times and sets of ranks, as people read them."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.diagnosis.model.foreign_ranks import by_job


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
