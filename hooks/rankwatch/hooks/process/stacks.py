"""The stacks of this process's threads, for where py-spy may not attach.

CPython has no safe call for this. `sys._current_frames()` can run finalisers under the runtime's lock,
another thread's frame can be freed while it is read, and faulthandler follows pointers that may be half set.
So this does as py-spy does. It has the kernel copy the interpreter's memory, which takes no lock and keeps
nothing alive, and where a stale pointer gives an error.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rankwatch.common.limits import MAX_FRAMES_PER_THREAD, MAX_THREADS_PER_INSPECTION
from rankwatch.hooks.compat import python_internals as internals
from rankwatch.hooks.compat.python_internals import Layout
from rankwatch.hooks.process.threads import get_ident

# Threads beyond those of an inspection give only their innermost frame, and each such place is given once.
MAX_FURTHER_PLACES = 256
MAX_THREADS = 4_096

_MAX_TEXT_CHARS = 4_096
_MAX_TABLE_BYTES = 256 * 1024
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}

Frame = dict[str, Any]
_Address = ctypes.c_void_p
_Buffer = ctypes.c_char * _MAX_TABLE_BYTES

# These keep the GIL, so that other threads seldom move in the middle of a stack.
_pread = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, _Address, ctypes.c_size_t, ctypes.c_int64)(
    ("pread", ctypes.pythonapi)
)
_interpreter = ctypes.PYFUNCTYPE(_Address)(("PyInterpreterState_Get", ctypes.pythonapi))
_newest_thread = ctypes.PYFUNCTYPE(_Address, _Address)(("PyInterpreterState_ThreadHead", ctypes.pythonapi))


class _Unreadable(Exception):
    pass


def look_at_threads() -> tuple[list[dict[str, Any]], BaseException | None]:
    """Stacks in the shape of py-spy's, and the exception in whose `except` or `finally` the main thread is.

    Nothing on a Python whose layout is not known.
    """
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if internals.LAYOUT and has_gil:
        with contextlib.suppress(OSError, _Unreadable), open("/proc/self/mem", "rb", buffering=0) as file:
            memory = _Memory(file.fileno(), internals.LAYOUT)
            threads = memory.threads()
            if _shows_the_truth(memory, threads):
                return _stacks(memory, threads), memory.handled_exception(next(iter(threads)))
    return [], None


def _shows_the_truth(memory: _Memory, threads: dict[int, int]) -> bool:
    """Of this thread, where it can be checked."""
    for own in (thread for thread, ident in threads.items() if ident == get_ident()):
        try:
            raise _Unreadable
        except _Unreadable as marker:
            names = [frame["name"] for frame in memory.stack(own, 8)]
            return _shows_the_truth.__name__ in names and memory.exception_address(own) == id(marker)
    return False


def _stacks(memory: _Memory, threads: dict[int, int]) -> list[dict[str, Any]]:
    # Not threading.enumerate(), which allocates under the lock that every thread needs to start and to end.
    known: dict[int, Any] = threading._active  # type: ignore[attr-defined]
    names = {ident: getattr(known.get(ident), "name", None) for ident in threads.values()}
    names[next(iter(threads.values()))] = "MainThread"  # gevent files it under another number
    others = [(thread, ident) for thread, ident in threads.items() if ident != get_ident()]
    whole, further = others[:MAX_THREADS_PER_INSPECTION], others[MAX_THREADS_PER_INSPECTION:]
    stacks = [(names[ident], memory.stack(thread, MAX_FRAMES_PER_THREAD)) for thread, ident in whole]
    places = {str(top := memory.stack(thread, 1)): (names[ident], top) for thread, ident in further}
    stacks += itertools.islice(places.values(), MAX_FURTHER_PLACES)
    return [{"thread_name": name, "frames": frames} for name, frames in stacks if frames]


class _Memory:
    def __init__(self, fd: int, layout: Layout) -> None:
        self._fd = fd
        self._layout = layout
        self._buffer = _Buffer()
        self._frames: dict[tuple[int, int], Frame] = {}

    def threads(self) -> dict[int, int]:
        """The address of each one's state, with its ident. The oldest first, which is the main thread."""
        found: dict[int, int] = {}
        thread = _newest_thread(_interpreter())
        while thread:
            if thread in found or len(found) == MAX_THREADS:
                raise _Unreadable
            found[thread] = self._number(thread + self._layout.thread_ident)
            thread = self._number(thread + internals.THREAD_NEXT)
        return dict(reversed(found.items()))

    def stack(self, thread: int, depth: int) -> list[Frame]:
        """Innermost first. Empty if it changed while it was read."""
        try:
            return [self._frame(*position) for position in list(self._positions(thread, depth))]
        except _Unreadable:
            return []

    def exception_address(self, thread: int) -> int:
        return self._number(thread + self._layout.thread_exception)

    def handled_exception(self, main_thread: int) -> BaseException | None:
        """The main thread's state outlives ours, and `value` takes its reference in one step."""
        if self.exception_address(main_thread) in (0, id(None)):
            return None
        with contextlib.suppress(ValueError):  # it has left the block since
            error: object = ctypes.py_object.from_address(main_thread + self._layout.thread_exception).value
            return error if isinstance(error, Exception) else None
        return None

    def _positions(self, thread: int, depth: int) -> Iterator[tuple[int, int]]:
        """Each frame's code, and how many bytes into it the frame is."""
        layout, frame, found = self._layout, thread, 0
        for offset in layout.thread_frame:
            frame = self._number(frame + offset)
        for _ in range(2 * depth + 1):
            if not frame or found == depth:
                return
            code = self._number(frame + layout.frame_code) & ~3  # from Python 3.14 the low bits are a tag
            if self._is_a_function(code):
                found += 1
                if layout.code_instructions:
                    yield (
                        code,
                        self._number(frame + layout.frame_instruction) - code - layout.code_instructions,
                    )
                else:
                    yield code, 2 * self._number(frame + layout.frame_instruction, 4)
            frame = self._number(frame + layout.frame_caller)

    def _is_a_function(self, code: int) -> bool:
        """From Python 3.12 a frame with no code, or with a stand-in that has no file, marks a call from C."""
        if not code or self._number(code + internals.OBJECT_TYPE) != id(CodeType):
            return False
        return self._text(self._number(code + self._layout.code_file)) not in ("<shim>", "__init__")

    def _frame(self, code: int, offset: int) -> Frame:
        if (code, offset) not in self._frames:
            layout = self._layout
            table = self._number(code + layout.code_lines)
            lines = self._read(table + internals.BYTES_DATA, self._length(table, bytes, _MAX_TABLE_BYTES))
            self._frames[code, offset] = {
                "filename": self._text(self._number(code + layout.code_file)),
                "name": self._text(self._number(code + layout.code_name)),
                "line": internals.line_at(lines, self._number(code + layout.code_first_line, 4), offset),
            }
        return self._frames[code, offset]

    def _text(self, text: int) -> str:
        length, state = self._length(text, str, _MAX_TEXT_CHARS), self._number(text + internals.STR_STATE, 4)
        width, is_ascii = state >> 2 & 7, state & 0x40
        data = self._read(
            text + (self._layout.ascii_data if is_ascii else self._layout.str_data), length * width
        )
        return data.decode(_ENCODINGS.get(width, "ascii"), "replace")

    def _length(self, address: int, kind: type, most: int) -> int:
        if self._number(address + internals.OBJECT_TYPE) != id(kind):
            raise _Unreadable
        return max(0, min(self._number(address + internals.OBJECT_LENGTH), most))

    def _number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._read(address, size), sys.byteorder, signed=True)

    def _read(self, address: int, size: int) -> bytes:
        if size > _MAX_TABLE_BYTES or _pread(self._fd, self._buffer, size, address) != size:
            raise _Unreadable
        return ctypes.string_at(self._buffer, size)
