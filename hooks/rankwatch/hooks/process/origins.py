"""Which thread made a call, and by which path through the user's code and installed packages."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import FrameType
from typing import Any

from rankwatch.common import frames
from rankwatch.common.limits import MAX_NAME_CHARS, MAX_PATH_FRAMES
from rankwatch.common.text import printable

MAX_DEPTH = 200

_MAX_FILES = 4_096

Site = tuple[str, int, str]
Origin = tuple[str, bool, tuple[Site, ...], str]

checkpoint_phases: dict[int, str] = {}  # by thread

_package_of = functools.lru_cache(_MAX_FILES)(frames.package_of)
# Not threading.current_thread(), which would register autograd's threads for ever.
_python_threads: dict[int, Any] = threading._active  # type: ignore[attr-defined]
_DummyThread = threading._DummyThread


def current_origin() -> Origin:
    """The thread's name, whether it is in the background, its frames less torch's, and its phase."""
    sites: list[Site] = []
    frame: FrameType | None = sys._getframe(2)  # the caller's own is ours, and costs time to make
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        if _package_of(code.co_filename) is not None:
            sites.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    ident = threading.get_ident()
    thread = _python_threads.get(ident)
    if thread is None or type(thread) is _DummyThread:
        return "native", False, tuple(sites), ""
    return thread.name, thread is not threading.main_thread(), tuple(sites), checkpoint_phases.get(ident, "")


def path_fields(sites: tuple[Site, ...]) -> dict[str, list[str]]:
    """Those of the CallPath message."""
    are_own = frames.are_own([file for file, _, _ in sites])
    own = [site for site, is_own in zip(sites, are_own, strict=True) if is_own]
    installed = sites[: are_own.index(True)] if own else ()
    return {
        "own": [site_name(*site) for site in own[:MAX_PATH_FRAMES]],
        "installed": [site_name(*site) for site in installed[:MAX_PATH_FRAMES]],
    }


def origin_fields(origin: Origin, path: dict[str, list[str]]) -> dict[str, Any]:
    """Those of the Signature message."""
    thread, background, _, phase = origin
    named = dict(zip(("call_site", "caller"), path["own"], strict=False))
    if phase:
        named["checkpoint_phase"] = phase
    return {"thread": printable(thread, MAX_NAME_CHARS), "background": background, **named}


def site_name(file: str, line: int | None, function: str) -> str:
    return frames.call_site(short_file(file), line or 0, function)


@functools.lru_cache(_MAX_FILES)
def short_file(file: str) -> str:
    # The script's folder, in case the job has taken it off the path.
    main = os.path.dirname(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    roots = [root for root in sys.path if isinstance(root, str)]
    return frames.short_file(
        file, roots if any(map(main.startswith, filter(None, roots))) else [*roots, main]
    )
