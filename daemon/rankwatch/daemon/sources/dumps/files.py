"""Finds and reads the dumps in a folder. A pickle may hold plain data only, so no code in it can run."""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from rankwatch.daemon.sources.dumps.records import Dump, NotADump, parse_dump
from rankwatch.proto.limits import MAX_WORLD_SIZE

MAX_FILE_BYTES = 256 * 1024 * 1024
MAX_FILES = 4 * MAX_WORLD_SIZE

# Memory that parsing a file may take, beyond a fixed allowance, for each of its bytes.
_GROWTH = 64
_ALLOWANCE_BYTES = 512 * 1024 * 1024
_SUFFIX = re.compile(r"\.(json|pkl|pickle|bin|dump|txt)$", re.IGNORECASE)


class DumpError(Exception):
    """There is nothing to analyse. The text is one line for the user."""


@dataclass(frozen=True)
class Problem:
    file: str
    problem: str


@dataclass
class Folder:
    dumps: dict[int, Dump] = field(default_factory=dict)
    files: dict[int, Path] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unreadable_ranks: set[int] = field(default_factory=set)
    stray_files: int = 0


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for the code {module}.{name}, which a dump never does")


def read_folder(root: Path) -> Folder:
    folder, members = Folder(), dict[str, tuple[int, ...]]()
    failed: list[tuple[Path, int, Exception]] = []
    for path in _files(root, folder):
        rank = _rank_in(path.name)
        if rank is None:
            folder.stray_files += 1
            continue
        try:
            _keep(folder, parse_dump(rank, _load(path), members), path)
        except (OSError, ValueError) as error:
            failed.append((path, rank, error))
    patterns = {_pattern(path) for path in folder.files.values()}
    for path, rank, why in failed:
        like_a_dump = _pattern(path) in patterns
        if isinstance(why, NotADump) and not like_a_dump:
            folder.stray_files += 1
            continue
        folder.problems.append(Problem(str(path), getattr(why, "strerror", None) or str(why)))
        if like_a_dump and rank not in folder.dumps:
            folder.unreadable_ranks.add(rank)
    return folder


def _files(root: Path, folder: Folder) -> Iterator[Path]:
    if not os.path.isdir(root):
        raise DumpError(f"{root} is not a folder")

    def unreadable(error: OSError) -> None:
        folder.problems.append(Problem(str(error.filename), str(error.strerror)))

    seen = 0
    for parent, subfolders, names in os.walk(root, onerror=unreadable):
        subfolders.sort()
        if (seen := seen + len(names)) > MAX_FILES:
            raise DumpError(f"{root} holds more than {MAX_FILES:,} files")
        # Opening a pipe would wait for ever.
        yield from (path for name in sorted(names) if os.path.isfile(path := Path(parent, name)))


def _rank_in(name: str) -> int | None:
    """torch puts the rank last. A name that says `rank` outright is believed first."""
    stem = _SUFFIX.sub("", name)
    found = re.findall(r"rank[_-]?([0-9]+)", stem, re.IGNORECASE) or re.findall(r"[0-9]+", stem)
    return int(found[-1]) if found and int(found[-1]) < MAX_WORLD_SIZE else None


def _pattern(path: Path) -> str:
    return re.sub(r"[0-9]+", "", path.name)


def _load(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(64)
        is_pickle = start.startswith(pickle.PROTO)
        if not is_pickle and not start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
            raise NotADump("it is neither a pickle nor JSON" if start else "it is empty")
        if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the {MAX_FILE_BYTES >> 20} MiB that a dump may be")
        data = start + file.read(MAX_FILE_BYTES)
    try:
        with _memory_limit(_ALLOWANCE_BYTES + _GROWTH * size):
            return _PlainUnpickler(io.BytesIO(data)).load() if is_pickle else json.loads(data)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"it is truncated or damaged: {str(error) or type(error).__name__}") from error


@contextlib.contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """A few bytes of a damaged pickle can ask for tens of gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + more_bytes
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _keep(folder: Folder, dump: Dump, path: Path) -> None:
    if earlier := folder.dumps.get(dump.rank):
        (_, older), (dump, path) = sorted(
            [(earlier, folder.files[dump.rank]), (dump, path)], key=lambda each: _freshness(each[0])
        )
        folder.problems.append(Problem(str(older), f"rank {dump.rank} also has {path}, which is used"))
    folder.dumps[dump.rank], folder.files[dump.rank] = dump, path


def _freshness(dump: Dump) -> tuple[bool, int]:
    """A job with both backends writes a file for each, and NCCL's is the one about training."""
    is_gloo = any(entry.backend == "gloo" for entry in dump.entries)
    return not is_gloo, max((entry.created_ns for entry in dump.entries), default=0)
