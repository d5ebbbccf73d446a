"""Finds the files that a job left behind, and tells dumps from logs. Nothing is extracted to disk."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from rankwatch.common.limits import MAX_WORLD_SIZE

MAX_FILES = 4 * MAX_WORLD_SIZE
MAX_NESTED_ARCHIVES = 2
# A pipe can be read only once, so a dump or an archive that comes through one is held in memory.
MAX_PIPED_BYTES = 256 * 1024 * 1024
STANDARD_INPUT = "standard input"
# What opening or reading an input can raise. zipfile reports encryption as a RuntimeError.
READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)

Opener = Callable[[], AbstractContextManager[BinaryIO]]

_HEAD_BYTES = 8192
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_DUMP_KEY = re.compile(r'"(entries|pg_config|pg_status|nccl_comm_state)"\s*:\s*[\[{]')
_SECOND_DOCUMENT = re.compile(r"\}[ \t\r]*\n\s*[^\s,\]}\x1a]")


class InputError(Exception):
    """There is nothing to analyse. The text is one line for the user."""


@dataclass(frozen=True)
class Problem:
    file: str
    problem: str


@dataclass(frozen=True)
class Input:
    name: str  # a member of an archive is named as if the archive were a folder
    size: int  # as stored, so a compressed file yields more. 0 for a pipe
    open: Opener  # gives it decompressed. It and reading raise one of READ_ERRORS
    modified_at: float = 0.0
    is_file: bool = False  # on its own, so another process can open it too


@dataclass
class Inputs:
    """Members of archives share a handle: read one at a time, and best in the order given."""

    logs: list[Input] = field(default_factory=list)
    dumps: list[Input] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def dump_bytes(self) -> int:
        return sum(each.size for each in self.dumps)


def find_inputs(paths: Sequence[Path]) -> Inputs:
    """Raises InputError. The path `-` is standard input."""
    finder = _Finder()
    for path in paths:
        finder.add_path(path)
    return finder.inputs


def reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class _Finder:
    def __init__(self) -> None:
        self.inputs = Inputs()
        self._seen: set[tuple[int, int]] = set()
        self._count = 0
        self._archives = _OpenArchives()

    def add_path(self, path: Path) -> None:
        try:
            if str(path) == "-":
                self._add_pipe(STANDARD_INPUT, sys.stdin.buffer)
            elif path.is_dir():
                self._add_folder(path)
            elif path.is_file():
                self._add_file(path)
            else:
                self._add_pipe(str(path), path.open("rb"))
        except FileNotFoundError:
            raise InputError(f"{path} is not a folder or a file") from None
        except READ_ERRORS as error:
            raise InputError(f"{path} cannot be read: {reason(error)}") from error

    def _add_folder(self, root: Path) -> None:
        def unreadable(error: OSError) -> None:
            self.inputs.problems.append(Problem(str(error.filename), reason(error)))

        for parent, subfolders, names in os.walk(root, onerror=unreadable, followlinks=True):
            if not self._is_new(os.stat(parent)):
                subfolders.clear()
                continue
            subfolders.sort()
            for path in (Path(parent, name) for name in sorted(names)):
                if os.path.isfile(path):  # opening a pipe would wait for ever
                    self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if self._is_new(status := path.stat()):
            self._add(Input(str(path), status.st_size, lambda: path.open("rb"), status.st_mtime, True), 0)

    def _is_new(self, status: os.stat_result) -> bool:
        identity = status.st_dev, status.st_ino
        is_new = identity not in self._seen or not status.st_ino
        self._seen.add(identity)
        return is_new

    def _add_pipe(self, name: str, pipe: BinaryIO) -> None:
        head, pipe = _look_ahead(pipe)
        if decompress := _decompressor(head):
            head, pipe = _look_ahead(decompress(pipe))
        if not (_is_dump(head) or _is_tar(head) or _is_zip(head)):
            self.inputs.logs.append(Input(name, 0, lambda: contextlib.nullcontext(pipe)))
        elif len(data := pipe.read(MAX_PIPED_BYTES + 1)) > MAX_PIPED_BYTES:
            raise InputError(
                f"{name} holds more than {MAX_PIPED_BYTES >> 20} MiB of dumps: give it as a file"
            )
        else:
            self._add(Input(name, len(data), partial(io.BytesIO, data)), 0)

    def _add(self, stored: Input, depth: int) -> None:
        self._count += 1
        if self._count > MAX_FILES:
            raise InputError(f"there are more than {MAX_FILES:,} files: name a subfolder")
        try:
            with stored.open() as file:
                head, opener = file.read(_HEAD_BYTES), stored.open
                if decompress := _decompressor(head):
                    opener = partial(_decompressed, stored.open, decompress)
                    head = _head(decompress(_replayed(head, file)))
            found = Input(stored.name, stored.size, opener, stored.modified_at, stored.is_file)
            if not _is_tar(head) and not _is_zip(head):
                (self.inputs.dumps if _is_dump(head) else self.inputs.logs).append(found)
            elif depth == MAX_NESTED_ARCHIVES:
                raise OSError(f"it is an archive within {depth} others")
            else:
                for member in (self._tar_members if _is_tar(head) else self._zip_members)(found, depth):
                    if not os.path.basename(member.name).startswith("._"):  # macOS's attributes
                        self._add(member, depth + 1)
        except READ_ERRORS as error:
            self.inputs.problems.append(Problem(stored.name, reason(error)))

    def _tar_members(self, tar: Input, depth: int) -> Iterator[Input]:
        archive = partial(self._archives.get, tar, depth, lambda file: tarfile.TarFile(fileobj=file))

        def open_member(info: tarfile.TarInfo) -> BinaryIO:
            return cast(BinaryIO, archive().extractfile(info))

        for info in archive():
            if info.isfile():
                name = f"{tar.name}/{info.name.removeprefix('./')}"
                yield Input(name, info.size, partial(open_member, info), info.mtime)

    def _zip_members(self, zipped: Input, depth: int) -> Iterator[Input]:
        archive = partial(self._archives.get, zipped, depth, zipfile.ZipFile)

        def open_member(info: zipfile.ZipInfo) -> BinaryIO:
            return cast(BinaryIO, archive().open(info))

        members = [info for info in archive().infolist() if not info.is_dir()]
        if {"data.pkl", "version"} <= {os.path.basename(info.filename) for info in members}:
            return  # a checkpoint, as torch.save writes it
        for info in members:
            yield Input(f"{zipped.name}/{info.filename}", info.file_size, partial(open_member, info))


class _OpenArchives:
    """The archive last used at each depth. A compressed one is quick to read only from front to back."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Input, Any, ExitStack]] = {}

    def get(self, source: Input, depth: int, read: Callable[[BinaryIO], Any]) -> Any:
        if depth not in self._open or self._open[depth][0] is not source:
            self._close(depth)
            with ExitStack() as stack:
                archive = read(stack.enter_context(source.open()))
                self._open[depth] = source, archive, stack.pop_all()
        return self._open[depth][1]

    def _close(self, depth: int) -> None:
        for each in sorted((each for each in self._open if each >= depth), reverse=True):
            self._open.pop(each)[2].close()

    def __del__(self) -> None:
        self._close(0)


class _Replay(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or cast(io.BufferedIOBase, self._rest).readinto1(buffer)


def _replayed(head: bytes, rest: BinaryIO) -> BinaryIO:
    return io.BufferedReader(_Replay(head, rest))


def _head(stream: BinaryIO) -> bytes:
    """What comes before the cut in a compressed file still counts. Its reader meets the cut again."""
    head = b""
    with contextlib.suppress(EOFError):
        while more := cast(io.BufferedIOBase, stream).read1(_HEAD_BYTES - len(head)):
            head += more
    return head


def _look_ahead(pipe: BinaryIO) -> tuple[bytes, BinaryIO]:
    head = _head(pipe)
    return head, _replayed(head, pipe)


def _decompressor(head: bytes) -> Callable[[BinaryIO], Any] | None:
    return next((each for magic, each in _DECOMPRESSORS.items() if head.startswith(magic)), None)


@contextlib.contextmanager
def _decompressed(stored: Opener, decompress: Callable[[BinaryIO], Any]) -> Iterator[BinaryIO]:
    with stored() as file, decompress(file) as stream:
        yield stream


def _is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ")


def _is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def _is_dump(head: bytes) -> bool:
    if _PICKLE.match(head):
        return True
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    return text.startswith("{") and bool(_DUMP_KEY.search(text)) and not _SECOND_DOCUMENT.search(text)
