"""What views are made of."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankwatch.present.text import count, duration

# Says a time of day. A terminal is read on the spot, and a page anywhere.
When = Callable[[float], str]


class Line(NamedTuple):
    text: str
    tone: str = ""  # or "dim", "warning" or "critical"


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Line]]
    more: Sequence[Line] = ()


def more(hidden: int, noun: str, where: str = "--all") -> list[Line]:
    return [Line(f"({count(hidden, f'more {noun}')}: see {where})", "dim")] if hidden > 0 else []


def given(*words: str) -> list[str]:
    return [each for each in words if each]


def some_time(seconds: float) -> str:
    return duration(seconds) if seconds else ""


def local_time(wall_time: float) -> str:
    return _time("", time.localtime, wall_time)


def utc_time(wall_time: float) -> str:
    return _time(" UTC", time.gmtime, wall_time)


def _time(zone: str, convert: Callable[[float], time.struct_time], wall_time: float) -> str:
    try:
        return time.strftime(f"%Y-%m-%d %H:%M:%S{zone}", convert(wall_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"
