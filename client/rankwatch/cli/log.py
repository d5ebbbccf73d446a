"""Writes to standard error, which under `rankwatch run` is the job's log."""

from __future__ import annotations

import sys

from rankwatch.common import stderr
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable

_STALLED_READER_SECONDS = 2.0


def write(text: str) -> None:
    if sys.stderr is sys.__stderr__:
        stderr.write(text, _STALLED_READER_SECONDS)
    else:  # a program that calls us has redirected it
        sys.stderr.write(text)


def say(words: str) -> None:
    write(f"rankwatch: {printable(words, MAX_TEXT_CHARS)}\n")
