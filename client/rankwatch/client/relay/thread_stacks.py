"""Turns a thread's stack, in py-spy's shape, into messages."""

from __future__ import annotations

import linecache
from typing import Any

from rankwatch.common import frames
from rankwatch.common.limits import MAX_FRAMES_PER_THREAD, MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.proto.v1.process_pb2 import Frame, ThreadStack

_INNER_FRAMES = 16


def sampled_frames(thread: dict[str, Any]) -> list[Frame]:
    """Both ends of a deep stack, since the user's frames are outermost. Only the innermost has its source."""
    stack = _jobs_frames(thread)
    del stack[_INNER_FRAMES : _INNER_FRAMES - MAX_FRAMES_PER_THREAD]
    return [_frame(*each, with_source=not depth) for depth, each in enumerate(stack)]


def thread_stack(thread: dict[str, Any]) -> ThreadStack:
    name = printable(thread.get("thread_name") or "unnamed", MAX_NAME_CHARS)
    stack = (_frame(*each) for each in _jobs_frames(thread)[:MAX_FRAMES_PER_THREAD])
    return ThreadStack(name=name, frames=stack, holds_gil=thread.get("owns_gil", False))


def _jobs_frames(thread: dict[str, Any]) -> list[tuple[dict[str, Any], bool]]:
    """Each with whether it is the user's own."""
    theirs = [frame for frame in thread["frames"] if "/rankwatch/hooks/" not in frame["filename"]]
    # The Python tap calls NCCL from a copy of its caller's frame.
    if len(theirs) > 1 and theirs[1] is not thread["frames"][1] and _place(theirs[0]) == _place(theirs[1]):
        del theirs[0]
    return list(zip(theirs, frames.are_own([frame["filename"] for frame in theirs]), strict=True))


def _place(frame: dict[str, Any]) -> tuple[str, int]:
    return frame["filename"], frame["line"]


def _frame(frame: dict[str, Any], is_own: bool, with_source: bool = True) -> Frame:
    file, line = frame["filename"], max(frame["line"] or 0, 0)
    return Frame(
        file=printable(file[-MAX_NAME_CHARS:], MAX_NAME_CHARS),
        line=line,
        function=printable(frame["name"].rpartition(".")[2], MAX_NAME_CHARS),  # as call sites name it
        source=printable(linecache.getline(file, line).strip(), MAX_NAME_CHARS) if with_source else "",
        library=not is_own,
        short_file=printable(frames.short_file(file), MAX_NAME_CHARS),
    )
