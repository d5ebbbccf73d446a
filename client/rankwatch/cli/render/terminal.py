"""Prints to a terminal or a log. Text is never read as markup, and control characters never get out."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankwatch.cli.render import log
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable

# A log keeps each sentence and each row on one line, for grep.
_LOG_WIDTH = 3 * MAX_TEXT_CHARS

Lines = Iterable[RenderableType]
BLANK = Text()


def text(words: str, style: str = "") -> Text:
    return Text(printable(words, MAX_TEXT_CHARS), style=style)


def indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by), expand=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    grid = Table(
        box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim", show_header=any(headings)
    )
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def when(wall_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wall_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def show(lines: Lines, to_log: bool = False) -> None:
    """In one write, so that a job's own output does not land in the middle."""
    stream = sys.stderr if to_log else sys.stdout
    if stream is None:  # it is closed
        return
    console = Console(file=stream, width=None if stream.isatty() else _LOG_WIDTH, highlight=False)
    with console.capture() as captured:
        for line in lines:
            console.print(line)
    output = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    if to_log:
        log.write(output)
    else:
        stream.write(output.encode(console.encoding, "replace").decode(console.encoding))
        stream.flush()
