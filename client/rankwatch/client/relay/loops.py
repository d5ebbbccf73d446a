"""Reads from a trainer's source which of its `while` loops only wait."""

from __future__ import annotations

import ast
import functools
import re
from pathlib import Path
from typing import NamedTuple

_MAX_FILES = 64
# A longer loop is there for something else, even if it sleeps.
_LINES_OF_A_POLL = 12

_SLEEPS = re.compile(r"\bsleep\(")
# Functions that only ask, so that a loop around them does nothing.
_ASKS = re.compile(
    r"(is|has)_\w+|\w+_nowait|isfile|isdir|exists|empty|full|done|ready|running|poll|query|locked|check|qsize|len"
)
_DOES_SOMETHING = ast.AugAssign, ast.BinOp, ast.For, ast.comprehension, ast.Await, ast.Yield, ast.YieldFrom


class Place(NamedTuple):
    file: str
    line: int


class _Loop(NamedTuple):
    first_line: int
    is_empty: bool
    polls: bool


def empty_loop_at(place: Place) -> Place | None:
    """Where the loop begins, if it only asks and does nothing."""
    loop = _loops(place.file).get(place.line)
    return Place(place.file, loop.first_line) if loop and loop.is_empty else None


def is_a_plain_sleep(place: Place, source: str) -> bool:
    """A sleep between two questions is a wait for whatever is asked about."""
    return bool(_SLEEPS.search(source)) and not ((loop := _loops(place.file).get(place.line)) and loop.polls)


@functools.lru_cache(_MAX_FILES)
def _loops(file: str) -> dict[int, _Loop]:
    """The innermost one, by line."""
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[int, _Loop] = {}
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.While)):
        lines = range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
        asks = [_asks(node) for node in ast.walk(loop) if isinstance(node, ast.Call)]
        acts = any(isinstance(node, _DOES_SOMETHING) for each in loop.body for node in ast.walk(each))
        polls = any(asks) and len(lines) <= _LINES_OF_A_POLL
        found |= dict.fromkeys(lines, _Loop(loop.lineno, all(asks) and not acts, polls))
    return found


def _asks(call: ast.Call) -> bool:
    return bool(_ASKS.fullmatch(getattr(call.func, "attr", "") or getattr(call.func, "id", "")))
