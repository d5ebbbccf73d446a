"""Reads the memory controller of this process's cgroup, which the trainer shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNLIMITED = 2**60  # version 1 writes "no limit" as a number past this


class _Files(NamedTuple):
    events: str
    limit: str
    usage: str
    inactive_cache: str  # its key in memory.stat


_VERSION_1 = _Files(
    "memory.oom_control", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
)
_VERSION_2 = _Files("memory.events", "memory.max", "memory.current", "inactive_file")


class Cgroup:
    """What cannot be read is 0."""

    def __init__(
        self, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
    ) -> None:
        self._levels: list[tuple[Path, _Files]] = []  # innermost first
        with contextlib.suppress(OSError, ValueError):
            self._levels = list(_levels(membership.read_text(), root))
        self._limiting = min(self._levels, key=lambda level: _limit(*level) or _UNLIMITED, default=None)

    def oom_kills(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            for folder, files in self._levels:
                if (folder / files.events).exists():
                    return _counter(folder / files.events, "oom_kill")
        return 0

    def memory(self) -> tuple[int, int]:
        """Bytes in use, less the cache that can be dropped, and allowed, where the limit is lowest."""
        with contextlib.suppress(OSError, ValueError):
            if self._limiting and (limit := _limit(*self._limiting)):
                folder, files = self._limiting
                used = int((folder / files.usage).read_text())
                return max(used - _counter(folder / "memory.stat", files.inactive_cache), 0), limit
        return 0, 0


def _limit(folder: Path, files: _Files) -> int:
    with contextlib.suppress(OSError, ValueError):  # version 2 writes "max"
        if (limit := int((folder / files.limit).read_text())) < _UNLIMITED:
            return limit
    return 0


def _counter(file: Path, name: str) -> int:
    return int(dict(line.split() for line in file.read_text().splitlines()).get(name, 0))


def _levels(membership: str, root: Path) -> Iterator[tuple[Path, _Files]]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, files = root / "memory", _VERSION_1
        elif not controllers:
            mount, files = root, _VERSION_2
        else:
            continue
        # A container may see only the lower part of its path, and a leaf may have no memory controller.
        own = Path(path.lstrip("/"))
        yield from ((mount / folder, files) for folder in (own, *own.parents))
