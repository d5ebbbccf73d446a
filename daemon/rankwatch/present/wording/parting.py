"""Where ranks first made different calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from rankwatch.diagnosis.model.calls import CallPath
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording.phrases import subject

Ranks = Collection[int]


def place(path: CallPath, others: Iterable[CallPath]) -> str:
    """The user's innermost frame that sets the path apart, since a shared helper says nothing."""
    if not path.own:
        return "torch's own code"
    rest = [other for other in others if other != path]
    for frame in path.own:
        if not any(frame in other.own for other in rest):
            return frame if frame == path.own[0] else f"{frame} (through {path.own[0]})"
    alike = [other for other in rest if other.own == path.own]
    inside = (
        frame for frame in reversed(path.installed) if not any(frame in other.installed for other in alike)
    )
    through = next(inside, "") if alike else ""
    return f"{path.own[0]} (through {through})" if through else path.own[0]


def only_some(sequence: int, callers: Ranks, others: Ranks, where: str) -> str:
    return (
        f"They first parted at collective {sequence}, where {name_ranks(callers)} made a call that"
        f" {name_ranks(others)} did not, from {where}."
    )


def more_often(last: int, callers: Ranks, others: Ranks, more: int, where: str) -> str:
    return (
        f"They had parted by collective {last}: {name_ranks(callers)} made {count(more, 'more call')} than"
        f" {name_ranks(others)} from {where}."
    )


def different_places(sequence: int, odd: Ranks, usual: Ranks, odd_place: str, usual_place: str) -> str:
    return (
        f"They first parted at collective {sequence}, which {name_ranks(odd)} called from {odd_place} and"
        f" {name_ranks(usual)} from {usual_place}."
    )


def steps_apart(odd: Ranks, usual: Ranks, ahead: int, since: int | None) -> str:
    distance = f"{count(abs(ahead), 'optimizer step')} {'ahead of' if ahead > 0 else 'behind'}"
    when = f", since collective {since}" if since else ""
    return sentence(f"{subject(odd, 'is', 'are')} {distance} {name_ranks(usual)}{when}")


def advice(parting: str, at_the_collision: str) -> str:
    return f"{parting} Look there first, since what followed may only be its effect. {at_the_collision}"
