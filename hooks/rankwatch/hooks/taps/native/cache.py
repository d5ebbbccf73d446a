"""Where this environment's native tap is kept, and whether it may be used. This never imports torch."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from rankwatch.common.limits import MAX_LANES_PER_RANK
from rankwatch.hooks.backends import completion, marker_table
from rankwatch.hooks.process import origins
from rankwatch.hooks.ring import poller
from rankwatch.proto import ring as layout

TAP_VARIABLE = "RANKWATCH_TAP"
CACHE_VARIABLE = "RANKWATCH_CACHE_DIR"
MODULE = "rankwatch_tap"
SOURCES = Path(__file__).parent
MAX_KNOWN_CALLS = 8_192
NO_COMPILER = "there is no C++ compiler: install g++, or name one in CXX"

# An operation on a device that is pending for this long is reported as taken by its backend.
_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Build:
    """One torch, one Python and one release of rankwatch. Another of any has another folder."""

    folder: Path

    @property
    def library(self) -> Path:
        return self.folder / f"{MODULE}.so"

    @property
    def failure(self) -> Path:
        """The reason on its first line, then the compiler's output."""
        return self.folder / "failure.txt"

    def make_folder(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)

    def problem(self) -> str | None:
        """Why it cannot be loaded."""
        try:
            # Whoever can write there could run code in the trainer.
            for path in (self.library, self.folder, self.folder.parent):
                status = path.stat()
                if status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022:
                    return f"other users can write to {path}"
        except FileNotFoundError:
            return self._why_missing()
        except OSError as error:
            return f"{self.folder} cannot be read: {error.strerror}"
        return None

    def _why_missing(self) -> str:
        if self.failure.exists():
            return self.failure.read_text(errors="replace").partition("\n")[0]
        if any(self.folder.parent.glob(f"*/{MODULE}.so")):
            return "the builds in the cache are stale: they are for another torch, Python or rankwatch"
        return "it is not built" if compiler() else NO_COMPILER


def wanted_tap() -> str:
    """`auto`, `python` or `native`, unless the user has mistyped it."""
    return os.environ.get(TAP_VARIABLE, "").strip().lower() or "auto"


def compiler() -> list[str] | None:
    command = os.environ.get("CXX", "").split() or ["c++"]
    return command if shutil.which(command[0]) else None


def definitions() -> dict[str, int]:
    """The numbers that the C++ shares with Python."""
    return {
        **{f"RING_{name}": value for name, value in vars(layout).items() if type(value) is int},
        "RING_EVENT_BYTES": layout.EVENT.size,
        "RING_MAX_DEFINITION_BYTES": layout.Log.max_line_of(layout.DEFINITIONS_BYTES),
        "RING_MAX_LANES": MAX_LANES_PER_RANK,
        "RANKWATCH_MAX_DEPTH": origins.MAX_DEPTH,
        "RANKWATCH_MAX_IN_FLIGHT": completion.MAX_IN_FLIGHT,
        "RANKWATCH_MAX_HIDDEN": completion.MAX_HIDDEN,
        "RANKWATCH_MAX_MARKERS": marker_table.MAX_MARKERS,
        "RANKWATCH_MAX_AWAITED": marker_table.MAX_AWAITED,
        "RANKWATCH_MAX_STOPWATCHES": marker_table.MAX_STOPWATCHES,
        "RANKWATCH_MARKERS_BYTES": ctypes.sizeof(marker_table.Table),
        "RANKWATCH_MAX_KNOWN_CALLS": MAX_KNOWN_CALLS,
        "RANKWATCH_AT_ONCE_NS": int(completion.AT_ONCE_SECONDS * 1e9),
        "RANKWATCH_FAST_NS": int(poller.FAST_SECONDS * 1e9),
        "RANKWATCH_STAY_FAST_NS": int(poller.STAY_FAST_SECONDS * 1e9),
        "RANKWATCH_REPORT_NS": int(_REPORT_SECONDS * 1e9),
    }


def current_build() -> Build | None:
    """None where there is no torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    torch_folder = Path(spec.origin).parent
    digest = hashlib.sha256(repr((sys.version, platform.libc_ver(), definitions())).encode())
    for path in sorted(each for each in SOURCES.iterdir() if each.suffix in (".cpp", ".c", ".h")):
        digest.update(path.read_bytes())
    digest.update((torch_folder / "version.py").read_bytes())
    # Two builds of torch can share a version and a commit.
    for path in sorted(torch_folder.glob("lib/libtorch*.so")):
        digest.update(f"{path.name} {path.stat().st_size}".encode())
    return Build(_cache() / f"{sysconfig.get_config_var('SOABI')}-{digest.hexdigest()[:16]}")


def _cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or f"{home}/rankwatch").absolute() / "taps"
