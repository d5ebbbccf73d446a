"""What `explain` and `stacks` print."""

from __future__ import annotations

from rankwatch.present.terminal.drawing import BLANK, Parts, block, grid, indented, paragraphs, row, text
from rankwatch.present.text import count
from rankwatch.present.views.incident import USUAL, Detail, view_incident
from rankwatch.present.views.parts import Line, given, local_time
from rankwatch.present.views.stacks import Cards, merged
from rankwatch.proto.v1.query_pb2 import Incident, Stacks


def explain(incident: Incident, detail: Detail = USUAL) -> Parts:
    view = view_incident(incident, detail, local_time)
    entry = view.entry
    yield row(
        Line(entry.kind, entry.tone if entry.is_open else "dim"),
        *view.place,
        "" if entry.is_open else "(closed)",
    )
    yield from (
        text(line, "bold") for line in given(entry.over * entry.is_dated, entry.summary, view.suspects)
    )
    yield from paragraphs(
        block("", view.sides),
        block(view.waits_title, view.waits if view.waits[1:] else []),  # a single one is the summary
        block("What the hardware reported", view.hardware),
        _cards(view.ranks),
        [*map(row, view.partings), *block("The operations before", view.earlier)],
        map(row, view.aftermath),
        [text(view.state, "dim"), *map(text, given(view.learnt, view.points_at)), text(view.advice, "bold")],
    )


def job_stacks(job: str, stacks: Stacks, everything: bool) -> Parts:
    ranks = sum(len(group.ranks) for group in stacks.groups)
    as_of = f", as of {local_time(stacks.taken_at)}" if ranks else ""
    yield row(Line(job, "bold"), f"{count(ranks, 'rank')} at {count(len(stacks.groups), 'place')}{as_of}")
    yield BLANK
    yield from _cards(merged(stacks, everything, local_time)._replace(title=""))


def _cards(cards: Cards) -> Parts:
    if cards.title:
        yield text(f"{cards.title}:")
    for card in cards.cards:
        yield row(Line(card.title, "bold yellow" if card.role == "suspect" else "bold"), *card.facts)
        yield from block("", card.lines)
        for stack in card.stacks:
            rows = [
                (Line(each.full_site or each.site, "dim" * each.is_library), Line(each.source, "dim"))
                for each in stack.frames
            ]
            yield indented(text(f"{stack.title}:", "dim"))
            yield indented(grid(("", ""), rows, slice(None if stack.frames[0].full_site else 0)), 4)
    yield from map(row, cards.notes)
