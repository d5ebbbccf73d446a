"""Has the native tap built, in a process of its own, since that takes torch and a compiler."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from rankwatch.cli.log import say
from rankwatch.hooks.taps.native import cache

_BUILD = [sys.executable, "-m", "rankwatch.hooks.taps.native.build"]


class NotBuilt(Exception):
    """The text says why."""


def build_now() -> Path:
    target = cache.current_build()
    if target is None:
        raise NotBuilt(f"torch is not installed for {sys.executable}")
    if not target.library.exists():
        say("building the native tap, which takes about a minute")
        done = subprocess.run(
            _BUILD, cwd="/", env=_environment(target), capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise NotBuilt(
                done.stderr.strip().rpartition("\n")[2] or f"the build exited with {done.returncode}"
            )
    if problem := target.problem():
        raise NotBuilt(problem)
    return target.library


def build_on_first_use() -> None:
    """In the background, so that no job waits for it. A build that has failed is left to `build-tap`."""
    with contextlib.suppress(OSError):
        target = cache.current_build() if cache.wanted_tap() != "python" and cache.compiler() else None
        if target is None or target.library.exists() or target.failure.exists():
            return
        target.make_folder()
        subprocess.Popen(
            [*_BUILD, "--background"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=_environment(target),
            start_new_session=True,
        )
        say("building the native tap in the background; until it is there, jobs get the slower Python tap")


def _environment(target: cache.Build) -> dict[str, str]:
    """For a process in /, where no file of the user's can shadow a module."""
    return {**os.environ, cache.CACHE_VARIABLE: str(target.folder.parents[1])}
