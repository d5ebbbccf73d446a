"""Text that comes from a job or a user, as every process takes it in."""

from __future__ import annotations

import math
import re

_UNIT_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0, "": 1.0}


def printable(text: str, limit: int) -> str:
    """One line of at most `limit` characters, with nothing that a terminal or a log would act on."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def parse_duration(text: str) -> float:
    """Seconds in a text such as `500ms`, `10s`, `5m`, `1h` or `2.5`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d|)", text.strip())
    if not match or not math.isfinite(seconds := float(match[1]) * _UNIT_SECONDS[match[2]]):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 10s or 5m")
    return seconds
