"""What the commands share for their results and their errors."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import click

from rankwatch.cli.log import say
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable


class Problem(click.ClickException):
    def __init__(self, problem: object, exit_code: int = 1) -> None:
        super().__init__(printable(str(problem), MAX_TEXT_CHARS))
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: Any = None) -> None:
        say(self.message)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    from rankwatch.client import NoSuchIncident, NoSuchJob, SidecarUnavailable, WrongToken
    from rankwatch.history.report_format import ReportError
    from rankwatch.history.sinks.store import StoreError

    try:
        yield
    except (NoSuchIncident, NoSuchJob, SidecarUnavailable, WrongToken, StoreError, ReportError) as error:
        raise Problem(error) from None


def write_file(path: str, content: str) -> None:
    try:
        with click.open_file(path, "wb") as file:
            file.write(content.encode())
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))
