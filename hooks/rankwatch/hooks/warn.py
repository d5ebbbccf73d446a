"""The hooks' only output. Not `warnings` or `logging`, which a job may have turned into errors or off."""

from __future__ import annotations

import contextlib
import sys

from rankwatch.proto.limits import MAX_TEXT_CHARS
from rankwatch.proto.text import printable

_topics_warned_of: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _topics_warned_of:
        _topics_warned_of.add(topic)
        with contextlib.suppress(Exception):
            sys.stderr.write(f"rankwatch: warning: {printable(message, MAX_TEXT_CHARS)}\n")
            sys.stderr.flush()
