"""What a sidecar has worked out about each running job, kept for the one that takes over after a restart.

These are the objects themselves, pickled, so they serve only the same code within the same boot. That is why
they need no flush to the disk, and no migration: without one, a job goes on from its stored attempt.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import io
import logging
import os
import pickle
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rankwatch.history.sink_writer import Writer

MAX_CARRYOVERS = 512
FOLDER_NAME = "running"

_CONTAINERS = {("collections", name) for name in ("Counter", "defaultdict", "deque")} | {
    ("builtins", "float")
}
_CLOCK_FILES = "/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"

Carryover = dict[str, Any]

log = logging.getLogger(__name__)


class Carryovers:
    """Keeps none."""

    def load(self, run: str) -> Carryover | None:
        return None

    def save(self, run: str, carryover: Carryover | None) -> None:
        pass


class CarryoverFiles(Carryovers):
    def __init__(self, state_dir: Path, modules: Iterable[ModuleType]) -> None:
        """`modules` have all the classes that a carryover holds, and the code that restores it."""
        self._modules = {module.__name__: module for module in modules}
        self._folder = state_dir / FOLDER_NAME / _stamp(self._modules.values())
        with contextlib.suppress(OSError):
            self._remove_old()
        self._writer = Writer(self._write, "Carryovers")

    def load(self, run: str) -> Carryover | None:
        try:
            found: Carryover = _Unpickler((self._folder / run).read_bytes(), self._modules).load()
        except OSError:
            return None
        except Exception as error:
            log.warning(
                "%s cannot be read (%r), so its job goes on from the store", self._folder / run, error
            )
            return None
        return found

    def save(self, run: str, carryover: Carryover | None) -> None:
        self._writer.submit(run, None if carryover is None else pickle.dumps(carryover))

    def close(self) -> None:
        self._writer.close()

    def _write(self, changes: Mapping[str, bytes | None]) -> None:
        for run, data in changes.items():
            path, partial = self._folder / run, self._folder / f"{run}.partial"
            with contextlib.suppress(OSError):  # the store says what is wrong with the disk
                if data is None:
                    path.unlink()
                    continue
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                partial.write_bytes(data)
                partial.replace(path)

    def _remove_old(self) -> None:
        for other in set(self._folder.parent.iterdir()) - {self._folder}:
            shutil.rmtree(other, ignore_errors=True)
        for path in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-MAX_CARRYOVERS]:
            path.unlink()


class _Unpickler(pickle.Unpickler):
    """Makes nothing but plain containers and the classes of the given modules."""

    def __init__(self, data: bytes, modules: Mapping[str, ModuleType]) -> None:
        super().__init__(io.BytesIO(data))
        self._modules = modules

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(self._modules.get(module), name, None)
        if (module, name) in _CONTAINERS or (isinstance(found, type) and found.__module__ == module):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} has no place in it")


def _stamp(modules: Iterable[ModuleType]) -> str:
    digest = hashlib.sha256()
    for path in (*_CLOCK_FILES, *map(inspect.getfile, modules)):
        with contextlib.suppress(OSError):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]
