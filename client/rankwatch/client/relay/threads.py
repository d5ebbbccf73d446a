"""Threads that show as ours in `top` and in a stack dump."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path


def name_this_thread(name: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(name)


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        name_this_thread(name)
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
