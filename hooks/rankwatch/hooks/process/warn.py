"""The hooks' only output. Not `warnings` or `logging`, which a job may have turned into errors or off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rankwatch.common import stderr
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable

_topics_warned_of: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _topics_warned_of:
        _topics_warned_of.add(topic)
        stderr.write(f"rankwatch: warning: {printable(message, MAX_TEXT_CHARS)}\n", patience=0)


def warn_of_loss(feature: str, error: Exception) -> None:
    warn_once(feature, f"{feature} cannot be seen on this version of torch; the rest is watched: {error!r}")


@contextlib.contextmanager
def optional_feature(feature: str) -> Iterator[None]:
    """Skips the rest of the block, with one warning, where a name that it needs has moved."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, OSError, TypeError) as error:
        warn_of_loss(feature, error)
