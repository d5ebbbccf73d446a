"""Python stacks: of one process, and of a whole job with equal ones merged."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.common.text import printable
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording.activity import site_of
from rankwatch.proto.v1.process_pb2 import Frame, Inspection
from rankwatch.proto.v1.query_pb2 import StackGroup, Stacks

Parts = Iterator[RenderableType]

# Lines for a job's stacks, so that they fit one screen.
SCREEN_LINES = 40

_FRAMES = 4
_OTHER_THREADS = 2
_SOURCE_CHARS = 66


def job_stacks(job: str, stacks: Stacks, everything: bool) -> Parts:
    ranks = sum(len(group.ranks) for group in stacks.groups)
    facts = f"  {count(ranks, 'rank')} at {count(len(stacks.groups), 'place')}"
    yield Text.assemble(text(job, "bold"), facts, f", as of {when(stacks.taken_at)}" if ranks else "")
    yield BLANK
    yield from merged(stacks, everything)


def merged(stacks: Stacks, everything: bool) -> Parts:
    """The largest group, then the smallest, which are likeliest to be the cause."""
    groups, room = (
        [*stacks.groups[:1], *sorted(stacks.groups[1:], key=lambda group: len(group.ranks))],
        SCREEN_LINES,
    )
    for index, group in enumerate(groups):
        blocks = list(_blocks(group.inspection, everything))
        room -= 1 + sum(1 + len(frames) for _, frames in blocks)
        if room < 0 and index and not everything:
            rest = [number for each in groups[index:] for number in each.ranks]
            yield text(
                f"({name_ranks(rest)} at {count(len(groups) - index, 'more place')}: see --all)", "dim"
            )
            break
        yield _heading(group)
        for title, frames in blocks:
            yield from _frames(title, frames, everything)
    yield from (text(note, "dim") for note in stacks.notes)


def _heading(group: StackGroup) -> Text:
    hosts = group.hosts[0] if len(group.hosts) == 1 else ""
    number = f"{len(group.ranks):,} ranks" if len(group.ranks) > 2 else ""
    doing = group.activity.partition(" at ")[0].removeprefix("is ")
    facts = ", ".join(filter(None, (number, hosts, doing)))
    return Text.assemble(
        text(sentence(name_ranks(group.ranks)).removesuffix("."), "bold"), text(f"  {facts}")
    )


def process_stacks(inspection: Inspection, everything: bool) -> Parts:
    taken = f", taken {when(inspection.taken_at)}" if inspection.taken_at else ""
    for index, (title, frames) in enumerate(_blocks(inspection, everything)):
        yield from _frames(title + taken * (not index), frames, everything)


def traceback(frames: Sequence[Frame], everything: bool) -> Parts:
    return _frames("Traceback", frames if everything else _main_frames(frames), everything)


def _blocks(inspection: Inspection, everything: bool) -> Iterator[tuple[str, Sequence[Frame]]]:
    # Helper threads of libraries would fill the screen.
    theirs = [each for each in inspection.threads[1:] if any(not frame.library for frame in each.frames)]
    threads = inspection.threads if everything else [*inspection.threads[:1], *theirs[:_OTHER_THREADS]]
    blocks = [(each.name + " (holds the GIL)" * each.holds_gil, each.frames) for each in threads]
    for worker in inspection.workers:
        title = (
            f"DataLoader worker, pid {', '.join(map(str, worker.pids[:4]))}{', …' * (len(worker.pids) > 4)}"
        )
        if everything or not worker.waits_for_work:
            blocks.append((title, worker.frames))
    return ((title, frames if everything else _main_frames(frames)) for title, frames in blocks if frames)


def _main_frames(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The user's, under the library call that they are in."""
    own = [frame for frame in frames if not frame.library]
    return ([*frames[:1]] * frames[0].library + own if own else frames)[:_FRAMES]


def _frames(title: str, frames: Sequence[Frame], everything: bool) -> Parts:
    rows = [
        [
            text(
                f"{each.file}:{each.line} in {each.function}" if everything else site_of(each),
                "dim" * each.library,
            ),
            text(each.source if everything else printable(each.source, _SOURCE_CHARS), "dim"),
        ]
        for each in frames
    ]
    yield indented(text(f"{title}, innermost first:", "dim"))
    grid = table(("", ""), rows)
    for column in grid.columns if not everything else ():
        column.no_wrap, column.overflow = True, "ellipsis"
    yield indented(grid, 4)
