"""Reads from a stack what a rank is doing while it makes no calls. Stacks are innermost first."""

from __future__ import annotations

import enum
import hashlib
import itertools
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from rankwatch.diagnosis.model.snapshot import Frame

MAX_ERRAND_RANKS = 64  # that are named with one errand

Stack = Sequence[Frame]

# These match `file:function` of a frame that is not the user's.
COMPILING = (
    r"/_dynamo/convert_frame\.py:|/_inductor/(compile_fx|async_compile)\.py:|/triton/compiler/"
    r"|/torch/utils/cpp_extension\.py:|/torch/__init__\.py:compile$"
)
_CHECKPOINT = r"/torch/serialization\.py:|/safetensors/|:_?(save|load)_checkpoint$|:(save|from)_pretrained$"
_LOCK = r"/filelock/|/file_baton\.py:"
_LOADER = r"/torch/utils/data/"
_MODEL = r"/torch/nn/modules/module\.py:_\w*call_impl$"
_REQUEST = r"/torch/(nn/|cuda/|_ops\.py:)"

_WRAPPERS = re.compile(r"<.*|__.*|_?(wrap|inner|decorat|compile_wrapper|fn$|func$).*")
_WAITS = re.compile(r"\.wait\(|barrier\w*\(|store\.get\(")


class Work(enum.Enum):
    COMPUTING = "computing"
    COMPILING = "compiling"
    MOVING_DATA = "moving_data"
    CHECKPOINT = "checkpoint"
    REQUESTS = "requests"  # waiting for them, which is a server's job


class Errand(NamedTuple):
    name: str
    line: str = ""


UNSEEN = Errand("code that cannot be seen")
AWAITING_REQUESTS = Errand("waiting for requests")


def errand_of(stack: Stack, calling_lines: Container[str]) -> Errand:
    """Where the stack leaves the lines that lead to communication, and the function that is called there.

    That stays the same all through an evaluation, while the innermost line does not.
    """
    frames = _outside_the_model(stack)
    own = [at for at, frame in enumerate(frames) if not frame.library]
    if not own:
        return UNSEEN
    at = next((at for at in own if site_of(frames[at]) not in calling_lines), own[-1])
    site, called = frames[at], frames[at + 1 :]
    if site_of(site) in calling_lines:  # so it is a framework that has left its loop
        called = (
            list(itertools.dropwhile(lambda frame: _leads_on(frame, calling_lines), called))[1:] or called
        )
    named = [frame for frame in called if not _WRAPPERS.fullmatch(frame.function)]
    names = (
        *(frame.function for frame in named[:1] if not frame.library),
        *["compiling"] * is_compiling(stack),
        *["importing"] * (bool(called) and called[0].file.startswith("<frozen importlib")),
        *["loading data"] * (bool(called) and _is_in(_LOADER, called[0])),
        *(frame.function for frame in named if not frame.function.startswith("_")),
        "top-level code" if site.function == "<module>" else site.function,
    )
    return Errand(names[0], f"{site.short_file}:{site.line}")


def place_of(stack: Stack) -> str:
    """Equal in later runs, unless the user's innermost line has moved. Python's own frames are left out."""
    frames = _outside_the_model(stack)
    theirs = (frame for frame in frames if not frame.library or "-packages/" in frame.file)
    line = next((frame.line for frame in reversed(frames) if not frame.library), 0)
    return place_key(line, *((frame.short_file, frame.function) for frame in theirs))


def place_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def site_of(frame: Frame) -> str:
    return f"{frame.short_file}:{frame.line} in {frame.function}"


def is_compiling(stack: Stack) -> bool:
    return _has(COMPILING, stack)


def is_in_a_checkpoint(stack: Stack) -> bool:
    return _has(_CHECKPOINT, stack)


def is_at_a_file_lock(stack: Stack) -> bool:
    return _has(_LOCK, stack)


def is_waiting(stack: Stack) -> bool:
    return is_at_a_file_lock(stack) or any(_WAITS.search(frame.source) for frame in stack[:1])


def is_in_a_request(stack: Stack, request_lines: Container[str]) -> bool:
    """Nothing tells all the ways of waiting for a client, so a server is taken to wait unless this holds."""
    return _has(_REQUEST, stack) or any(site_of(frame) in request_lines for frame in stack)


def _outside_the_model(stack: Stack) -> list[Frame]:
    """Outermost first."""
    return list(itertools.takewhile(lambda frame: not _is_in(_MODEL, frame), reversed(stack)))


def _leads_on(frame: Frame, calling_lines: Container[str]) -> bool:
    """Call paths leave out torch's frames and Python's."""
    return site_of(frame) in calling_lines or "-packages/" not in frame.file or "/torch/" in frame.file


def _has(pattern: str, stack: Stack) -> bool:
    return any(_is_in(pattern, frame) for frame in stack)


def _is_in(pattern: str, frame: Frame) -> bool:
    """To import a module is not to use it."""
    return (
        frame.library
        and frame.function != "<module>"
        and bool(re.search(pattern, f"{frame.file}:{frame.function}"))
    )
