"""What a verdict from logs leaves open."""

from __future__ import annotations

import enum
from collections.abc import Collection

from rankwatch.present.text import name_ranks, sentence
from rankwatch.present.wording.words import Words


class Doubt(enum.Enum):
    """Why the logs make a rank only a suspect."""

    GROUP = "the lines do not show which ranks share a group, or which rank of the job printed each"
    MAJORITY = "the log stops before the job's end, so ranks that it lacks may change the majority"
    OTHER_GROUP = "a rank that seems absent may be waiting in another group, of which the log says nothing"
    FINISHED = "ranks can also finish a collective when they called another one than their peers"
    UNEXPLAINED = "the log does not show that the fault began there: a victim can end in the same way"
    SEVERAL_ENDS = "they ended in different ways, and the log does not show which was first"


UNKNOWN_SIZE = "A log does not say how many ranks the job has. If it has more, give their logs too."
NO_STACKS = "The log has no Python stack of the call. TORCH_NCCL_TRACE_BUFFER_SIZE=2000 makes torch print it."
MAY_BE_A_DEADLOCK = (
    "Those ranks timed out in another group, so this may be a deadlock. All ranks must use their groups in"
    " the same order: look for what one side skipped."
)
NO_SEQUENCE = (
    "Every rank timed out, and this backend does not print which collective each was in. They may have made"
    " different calls: give their Flight Recorder dumps too, or watch the next run with `rankwatch run`."
)


def not_sure(ranks: Collection[int], doubt: Doubt) -> str:
    return f"Not sure of {name_ranks(ranks)}: {doubt.value}."


def printed_nothing(ranks: Collection[int]) -> str:
    return f"The log does not show where {name_ranks(ranks)} {'was' if len(ranks) == 1 else 'were'}."


def not_why(ranks: Collection[int]) -> str:
    return f"The log does not show what kept {name_ranks(ranks)}. `rankwatch run` takes a stack at the time."


def look_at_the_silent(ranks: Collection[int], site: str) -> str:
    call = f"the call at {site}" if site else "the call in which the others waited"
    return (
        f"Find out whether {name_ranks(ranks)} got to {call}."
        " Read what else was printed there, or give the Flight Recorder dumps too."
    )


def one_stack_missing(site: str) -> str:
    return f"One side called from {site}, and the log lacks the other's stack. Look for a branch before it."


def silent_members(summary: str, ranks: Collection[int]) -> str:
    return sentence(f"{name_ranks(ranks)} reported no error, while {summary[0].lower()}{summary[1:]}")


def timed_out_in(what: str, ranks: Collection[int], site: str) -> Words:
    return Words(
        summary=sentence(f"{name_ranks(ranks)} timed out in {what}{f' at {site}' if site else ''}"),
        advice="No rank in this log is missing from it. Give the logs of the other hosts, if there are any,"
        " and check the network.",
    )
