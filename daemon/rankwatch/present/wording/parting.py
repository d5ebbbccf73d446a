"""Where ranks first made different calls."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.diagnosis.checks.finding import Parting
from rankwatch.diagnosis.checks.parting import Branch, StepsApart, SurplusCall
from rankwatch.diagnosis.model.calls import CallPath
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording.phrases import subject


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


def told(parting: Parting) -> str:
    who, others, sequence = name_ranks(parting.ranks), name_ranks(parting.others), parting.sequence
    if isinstance(parting, StepsApart):
        distance = (
            f"{count(abs(parting.ahead), 'optimizer step')} {'ahead of' if parting.ahead > 0 else 'behind'}"
        )
        when = f", since collective {sequence}" if parting.is_dated else ""
        return sentence(f"{subject(parting.ranks, 'is', 'are')} {distance} {others}{when}")
    first = f"They first parted at collective {sequence}"
    if isinstance(parting, Branch):
        own, theirs = place(parting.path, [parting.others_path]), place(parting.others_path, [parting.path])
        return f"{first}, which {who} called from {own} and {others} from {theirs}."
    assert isinstance(parting, SurplusCall)
    where = place(parting.path, parting.among)
    if parting.more:
        more = count(parting.more, "more call")
        return f"They had parted by collective {sequence}: {who} made {more} than {others} from {where}."
    return f"{first}, where {who} made a call that {others} did not, from {where}."


def look_there_first(parting: Parting) -> str:
    return f"{told(parting)} Look there first, since what followed may only be its effect."
