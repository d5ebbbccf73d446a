"""What the commands share for their results and their errors."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from rankwatch.cli.log import say
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable

if TYPE_CHECKING:
    from rankwatch.present.terminal.drawing import Parts


class Problem(click.ClickException):
    def __init__(self, problem: object, exit_code: int = 1) -> None:
        super().__init__(printable(str(problem), MAX_TEXT_CHARS))
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: Any = None) -> None:
        say(self.message)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    from rankwatch.cli.connection import OtherRelease
    from rankwatch.client import NoSuchIncident, NoSuchJob, SidecarUnavailable, WrongToken
    from rankwatch.history.report_format import ReportError
    from rankwatch.history.sinks.store import StoreError

    try:
        yield
    except (
        NoSuchIncident,
        NoSuchJob,
        OtherRelease,
        SidecarUnavailable,
        WrongToken,
        StoreError,
        ReportError,
    ) as error:
        raise Problem(error) from None


def write_file(path: str, content: str) -> None:
    try:
        with click.open_file(path, "wb") as file:
            file.write(content.encode())
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None


def check_html_name(html: str | None, subject: str) -> None:
    """`--html NAME` would otherwise write to a file called NAME, or over the report that was to be read."""
    if html not in (None, "-") and not str(html).endswith((".html", ".htm")):
        raise click.UsageError(f"the file after --html must end in .html; put the {subject} before --html")


def answer(as_json: bool, document: object, parts: Parts) -> None:
    """Prints one of the two. The document may hold messages."""
    from rankwatch.history.documents import to_document
    from rankwatch.present.terminal.drawing import show

    if as_json:
        click.echo(json.dumps(document, indent=2, default=to_document))
    else:
        show(parts)
