"""Writes to standard error, which under `rankwatch run` is the job's log."""

from __future__ import annotations

from rankwatch.proto import stderr
from rankwatch.proto.limits import MAX_TEXT_CHARS
from rankwatch.proto.text import printable

_STALLED_READER_SECONDS = 2.0


def write(text: str) -> None:
    stderr.write(text, _STALLED_READER_SECONDS)


def say(words: str) -> None:
    write(f"rankwatch: {printable(words, MAX_TEXT_CHARS)}\n")
