"""Reads the count of out-of-memory kills in this process's cgroup, which the trainer shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path


def oom_kills(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """0 where it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        for file in _counter_files(membership.read_text(), root):
            if file.exists():
                counters = dict(line.split() for line in file.read_text().splitlines())
                return int(counters.get("oom_kill", 0))
    return 0


def _counter_files(membership: str, root: Path) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):  # version 1
            mount, name = root / "memory", "memory.oom_control"
        elif not controllers:
            mount, name = root, "memory.events"
        else:
            continue
        # A container may see only the lower part of its path, and a leaf may have no memory controller.
        own = Path(path.lstrip("/"))
        yield from (mount / folder / name for folder in (own, *own.parents))
