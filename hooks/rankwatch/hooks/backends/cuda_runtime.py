"""The few CUDA calls that the hooks make. They go through ctypes, so that none holds the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_void_p
from typing import Any

import torch

from rankwatch.hooks.compat import torch_internals

DISABLE_TIMING = 2

_NOT_READY = 600
_NON_BLOCKING = 1
_RELAXED_CAPTURE_MODE = 2


class CudaError(Exception):
    """The job meets it too, at its own next call."""


class Runtime:
    """The one that torch has loaded. Events and streams are their addresses."""

    def __init__(self) -> None:
        library, prefix = ctypes.CDLL(None), "hip" if torch.version.hip else "cuda"

        def function(name: str, *arguments: Any) -> Any:
            found = library[prefix + name]
            found.argtypes = arguments
            return found

        self.create_event = function("EventCreateWithFlags", c_void_p, c_int)
        self.record_event = function("EventRecord", c_void_p, c_void_p)
        self.is_capturing = function("StreamIsCapturing", c_void_p, c_void_p)
        self.clear_error = function("GetLastError")
        self._query = function("EventQuery", c_void_p)
        self._elapsed = function("EventElapsedTime", c_void_p, c_void_p, c_void_p)
        self._create_stream = function("StreamCreateWithFlags", c_void_p, c_int)
        self._set_device = function("SetDevice", c_int)
        self._exchange_capture_mode = function("ThreadExchangeStreamCaptureMode", c_void_p)

    # On the thread that issues an operation.

    @contextlib.contextmanager
    def current_stream(self, device: int) -> Iterator[int | None]:
        """None while it is being captured.

        The handle of a default stream means that of the current device.
        """
        with torch.cuda.device(device):
            stream, capturing = torch_internals.current_stream_handle(device), c_int()
            self._check(self.is_capturing(stream, byref(capturing)))
            yield None if capturing.value else stream

    def record(self, event: int | None, stream: int, flags: int = DISABLE_TIMING) -> int:
        """Makes the event if there is none yet."""
        if not event:
            made = c_void_p()
            self._check(self.create_event(byref(made), flags))
            event = made.value or 0
        self._check(self.record_event(event, stream))
        return event

    def new_stream(self) -> int:
        made = c_void_p()
        self._check(self._create_stream(byref(made), _NON_BLOCKING))
        return made.value or 0

    # On the observer's thread alone, since a sick driver can hold these up.

    def observe(self, device: int) -> None:
        """In the usual mode, a query from any thread would spoil a capture."""
        self._check(self._exchange_capture_mode(byref(c_int(_RELAXED_CAPTURE_MODE))))
        self._check(self._set_device(device))

    def has_happened(self, event: int) -> bool:
        return self._is_ready(self._query(event))

    def nanoseconds_between(self, start: int, end: int) -> int | None:
        milliseconds = c_float()
        ready = self._is_ready(self._elapsed(byref(milliseconds), start, end))
        return max(int(milliseconds.value * 1e6), 0) if ready else None

    def _is_ready(self, result: int) -> bool:
        if result != _NOT_READY:
            self._check(result)
        return result != _NOT_READY

    def _check(self, result: int) -> None:
        if result:
            self.clear_error()  # or torch would take it for the error of its next kernel
            raise CudaError(result)


@functools.cache
def runtime() -> Runtime:
    """Raises AttributeError where torch has linked it statically."""
    return Runtime()
