"""Which thread made a call, and from which lines of the user's code."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from rankwatch.proto import frames
from rankwatch.proto.limits import MAX_NAME_CHARS
from rankwatch.proto.text import printable

MAX_DEPTH = 200

_MAX_FILES = 4_096

Site = tuple[str, int, str]
Origin = tuple[str, bool, tuple[Site, ...], str]

checkpoint_phases: dict[int, str] = {}  # by thread

_is_library: dict[str, bool] = {}
# Not threading.current_thread(), which would register autograd's threads for ever.
_python_threads: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
_DummyThread = threading._DummyThread


def current_origin() -> Origin:
    """The thread's name, whether it is in the background, the two innermost user frames, and its phase."""
    sites: list[Site] = []
    frame: FrameType | None = sys._getframe(2)  # the caller's own is ours, and costs time to make
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        library = _is_library.get(code.co_filename)
        if library is None:
            library = _learn(code.co_filename)
        if not library:
            sites.append((code.co_filename, frame.f_lineno, code.co_name))
            if len(sites) == 2:
                break
        frame = frame.f_back
    ident = threading.get_ident()
    thread = _python_threads.get(ident)
    if thread is None or type(thread) is _DummyThread:
        return "native", False, tuple(sites), ""
    return thread.name, thread is not threading.main_thread(), tuple(sites), checkpoint_phases.get(ident, "")


def origin_fields(origin: Origin) -> dict[str, Any]:
    thread, background, sites, phase = origin
    named = dict(zip(("call_site", "caller"), (frames.call_site(*site) for site in sites), strict=False))
    if phase:
        named["checkpoint_phase"] = phase
    return {"thread": printable(thread, MAX_NAME_CHARS), "background": background, **named}


def _learn(file: str) -> bool:
    if len(_is_library) >= _MAX_FILES:
        _is_library.clear()
    library = _is_library[file] = frames.is_library(file)
    return library
