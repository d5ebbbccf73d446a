"""Draws the parts of views. Text is never read as markup, and control characters never get out."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import rich.table
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.present.views.parts import Line, Table

# A log keeps each sentence and each row on one line, for grep.
_LOG_WIDTH = 3 * MAX_TEXT_CHARS
# For the tones of lines and of conditions.
_STYLES = {
    "critical": "bold red",
    "bad": "bold red",
    "warning": "yellow",
    "warn": "yellow",
    "good": "",
    "quiet": "dim",
}

Parts = Iterator[RenderableType]
Row = Sequence[str | Line]
BLANK = Text()


def text(words: str, style: str = "") -> Text:
    """`style` is a tone, or one of rich's."""
    return Text(printable(words, MAX_TEXT_CHARS), style=_STYLES.get(style, style))


def row(*cells: str | Line) -> Text:
    return Text("  ").join(_cell(cell) for cell in cells if cell)


def indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by), expand=False)


def grid(headings: Sequence[str], rows: Iterable[Row], wraps: slice = slice(None)) -> rich.table.Table:
    """Only the columns in `wraps` take more lines where the screen is narrow."""
    drawn = rich.table.Table(
        box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim", show_header=any(headings)
    )
    for heading in headings:
        drawn.add_column(heading, no_wrap=True, overflow="ellipsis")
    for column in drawn.columns[wraps]:
        column.no_wrap, column.overflow = False, "fold"
    for cells in rows:
        drawn.add_row(*map(_cell, cells))
    return drawn


def block(title: str, content: Table | Sequence[Line]) -> Parts:
    """Indented under its title. Nothing if there is no content."""
    parts: list[RenderableType]
    if isinstance(content, Table):
        parts = [grid(content.headings, content.rows), *map(_cell, content.more)] if content.rows else []
    else:
        parts = [*map(_cell, content)]
    if parts and title:
        yield text(f"{title}:")
    yield from map(indented, parts)


def paragraphs(*sections: Iterable[RenderableType]) -> Parts:
    """A blank line before each that is not empty."""
    for section in sections:
        if parts := list(section):
            yield from (BLANK, *parts)


def rendered(parts: Iterable[RenderableType], stream: TextIO) -> str:
    """As one text, so that a job's own output does not land in the middle."""
    console = Console(file=stream, width=None if stream.isatty() else _LOG_WIDTH, highlight=False)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    output = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    return output.encode(console.encoding, "replace").decode(console.encoding)


def show(parts: Iterable[RenderableType]) -> None:
    if sys.stdout is not None:  # it may be closed
        sys.stdout.write(rendered(parts, sys.stdout))
        sys.stdout.flush()


def _cell(cell: str | Line) -> Text:
    return text(cell) if isinstance(cell, str) else text(*cell)
