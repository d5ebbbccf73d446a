"""Python stacks: of one process, and of a whole job with equal ones merged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.common.text import printable
from rankwatch.present.text import count, name_ranks
from rankwatch.present.views.parts import Line, When, given
from rankwatch.present.wording.activity import site_of
from rankwatch.proto.v1.process_pb2 import Frame, Inspection
from rankwatch.proto.v1.query_pb2 import Stacks

# Lines for a job's stacks, so that they fit one screen.
SCREEN_LINES = 40

_FRAMES = 4
_OTHER_THREADS = 2
_PIDS = 4
_HOSTS = 3
_SOURCE_CHARS = 66


class StackFrame(NamedTuple):
    site: str
    full_site: str  # with the file's whole path, where everything is wanted
    source: str
    is_library: bool


class Stack(NamedTuple):
    title: str
    frames: list[StackFrame]
    is_minor: bool


@dataclass(frozen=True)
class Card:
    """A rank, or several that are at one place."""

    title: str
    facts: list[str]
    lines: list[Line]
    stacks: list[Stack]
    role: str = ""
    anchor: str = ""


class Cards(NamedTuple):
    title: str
    cards: list[Card]
    notes: list[Line]


def merged(
    stacks: Stacks, everything: bool, when: When, suspects: Iterable[int] = (), is_over: bool = False
) -> Cards:
    """The largest group, then the smallest, which are likeliest to be the cause."""
    groups = [*stacks.groups[:1], *sorted(stacks.groups[1:], key=lambda group: len(group.ranks))]
    cards: list[Card] = []
    suspected = set(suspects)
    notes, room = [Line(note, "dim") for note in stacks.notes], SCREEN_LINES
    for index, group in enumerate(groups):
        shown = process_stacks(group.inspection, everything)
        room -= 1 + sum(1 + len(each.frames) for each in shown)
        if room < 0 and index and not everything:
            rest = name_ranks(number for each in groups[index:] for number in each.ranks)
            notes.insert(0, Line(f"({rest} at {count(len(groups) - index, 'more place')}: see --all)", "dim"))
            break
        role = "suspect" if suspected and suspected.issuperset(group.ranks) else ""
        hosts = ", ".join(group.hosts[:_HOSTS]) + ", …" * (len(group.hosts) > _HOSTS)
        activity = in_the_past(group.activity) if is_over else group.activity
        facts = given(
            f"{len(group.ranks):,} ranks" if group.ranks[2:] else "",
            hosts if role or len(group.hosts) == 1 else "",
            activity and f"{'each' if group.ranks[1:] else 'it'} {activity}",
        )
        title = name_ranks(group.ranks).capitalize() + (role and f" ({role})")
        cards.append(Card(title, facts, [], shown, role))
    return Cards(f"Where the ranks were at {when(stacks.taken_at)}", cards, notes)


def in_the_past(activity: str) -> str:
    """Of words that follow "it"."""
    return f"was {activity[3:]}" if activity.startswith("is ") else activity


def process_stacks(inspection: Inspection, everything: bool, remark: str = "") -> list[Stack]:
    """`remark` goes into the title of the main thread's."""
    # Helper threads of libraries would fill the screen.
    theirs = [each for each in inspection.threads[1:] if any(not frame.library for frame in each.frames)]
    threads = inspection.threads if everything else [*inspection.threads[:1], *theirs[:_OTHER_THREADS]]
    found = []
    for index, thread in enumerate(threads):
        title = thread.name + " (holds the GIL)" * thread.holds_gil + remark * (not index)
        found.append(stack(title, thread.frames, everything, is_minor=index > 0))
    for worker in inspection.workers:
        pids = ", ".join(map(str, worker.pids[:_PIDS])) + ", …" * (len(worker.pids) > _PIDS)
        title = f"DataLoader worker, pid {pids}" + ", waiting for work" * worker.waits_for_work
        if everything or not worker.waits_for_work:
            found.append(stack(title, worker.frames, everything, worker.waits_for_work))
    return [each for each in found if each.frames]


def stack(title: str, frames: Sequence[Frame], everything: bool, is_minor: bool = False) -> Stack:
    if not everything:  # the user's, under the library call that they are in
        own = [frame for frame in frames if not frame.library]
        frames = ([*frames[:1]] * frames[0].library + own if own else frames)[:_FRAMES]
    shown = [
        StackFrame(site_of(each), f"{each.file}:{each.line} in {each.function}", each.source, each.library)
        if everything
        else StackFrame(site_of(each), "", printable(each.source, _SOURCE_CHARS), each.library)
        for each in frames
    ]
    return Stack(f"{title}, innermost first", shown, is_minor)
