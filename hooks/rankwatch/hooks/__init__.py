"""All of rankwatch that runs inside a trainer: `install()`, `uninstall()` and `expected()`.

torch imports this module while it is itself being imported, so nothing here imports torch at the top.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta

from rankwatch.common.switch import is_switched_on

__all__ = ["expected", "install", "uninstall"]


def install() -> None:
    """Watch this process's collectives. Call it before or after `init_process_group`; twice is harmless.

    Never raises: where the hooks cannot work, they print one warning and stay off.
    """
    try:
        from rankwatch.hooks.lifecycle import HOOKS

        HOOKS.install(switched_on_by_environment=is_switched_on(os.environ))
    except Exception as error:
        from rankwatch.hooks.process.warn import warn_once

        warn_once("off", f"cannot watch this process, which trains on unwatched: {error!r}")


def uninstall() -> None:
    """Undo `install()`. The sidecar then counts this rank as unwatched, not as gone."""
    if hooks := getattr(sys.modules.get("rankwatch.hooks.lifecycle"), "HOOKS", None):
        hooks.uninstall()


@contextlib.contextmanager
def expected(label: str, up_to: str | float | timedelta = "10m") -> Iterator[None]:
    """Mark work that others may wait for, or the wait itself, as normal for up to that long.

    Does nothing while the hooks are off, and never raises. A deadlock, a mismatch or a death in it is still
    reported at once. It also serves as a decorator.
    """
    hooks = getattr(sys.modules.get("rankwatch.hooks.lifecycle"), "HOOKS", None)
    block = hooks and hooks.begin_expected(label, up_to)
    try:
        yield
    finally:
        if hooks and block:
            hooks.end_expected(block)


def autoload() -> None:
    """The `torch.backends` entry point, which `import torch` calls."""
    if is_switched_on(os.environ):
        install()
