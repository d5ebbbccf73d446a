"""Puts the native kernels and wrapper in the place of the Python ones, which it falls back on."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwatch.hooks.compat.patches import Function
from rankwatch.hooks.compat.torch_internals import (
    DisableTorchFunction,
    hide_from_dynamo,
    never_inline,
    set_eval_frame,
)
from rankwatch.hooks.process.warn import warn_once
from rankwatch.hooks.ring.recorder import Lane
from rankwatch.hooks.taps.calls import CallReader
from rankwatch.hooks.taps.native import cache
from rankwatch.hooks.taps.native.in_flight import Position
from rankwatch.hooks.taps.native.run import Fingerprint, NativeTrainerRun
from rankwatch.hooks.taps.python import Tap
from rankwatch.hooks.taps.run import OnError, Started
from rankwatch.proto.ring import Ring


def choose_tap(on_error: OnError) -> Tap:
    """The native tap if it is built and wanted. Nothing is ever compiled here."""
    wanted = cache.wanted_tap()
    if wanted not in ("auto", "native", "python"):
        warn_once("tap", f"{cache.TAP_VARIABLE} is ignored: {wanted!r} is not auto, native or python")
    if wanted != "python":
        try:
            build = cache.current_build()
            problem = build.problem() if build else "torch's files cannot be found"
            if build and not problem:
                return NativeTap(on_error, load(build.library))
        except Exception as error:
            warn_once("tap", f"the Python tap serves, as the native one does not load: {error!r}")
        else:
            if wanted == "native":
                warn_once("tap", f"the Python tap serves in place of the native one: {problem}")
    return Tap(on_error)


def load(library: Path) -> Any:
    spec = importlib.util.spec_from_file_location(cache.MODULE, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class NativeTap(Tap):
    name = "native"

    def __init__(self, on_error: OnError, module: Any) -> None:
        super().__init__(on_error)
        self._module = module
        self._readers: Sequence[CallReader] = ()

    def _new_run(self, ring: Ring, timing_period: int | None) -> NativeTrainerRun:
        session = self._module.open_session(ring)
        run = NativeTrainerRun(session, ring, self.sees_device_calls, timing_period, self._on_error)
        run.groups.on_nccl_backend = self._catch_abort
        session.listen(_Callbacks(self, run, self._readers), run.in_flight.by_work)
        return run

    def _catch_abort(self, backend: Any) -> None:
        if not hasattr(backend, "uid"):  # ProcessGroupNCCL throws instead
            self._module.catch_abort(backend)

    def detach(self) -> None:
        super().detach()
        self._module.detach()

    def _register(self, readers: Sequence[CallReader]) -> None:
        self._readers = readers
        self._module.attach(list(readers))

    def _wait(self, native_wait: Function) -> Function:
        wrapper: Function = self._module.wrap_wait(native_wait, super()._wait(native_wait))
        return wrapper

    def _shortcut(self, purpose: str, original: Function, wrapper: Function) -> Function:
        native: Function = getattr(self._module, f"wrap_{purpose}")(original, wrapper)
        if not hasattr(original, "__code__"):
            return native

        # A Python function stays one, for torch.compile and for whoever inspects it.
        @never_inline
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return native(*args, **kwargs)

        return method

    def _enter_phase(self, phase: str) -> None:
        self._module.enter_phase(hash(phase))


def _callback(method: Function) -> Function:
    """Out of the sight of torch.compile and of the user's modes, and with its errors contained."""

    @hide_from_dynamo
    def callback(self: _Callbacks, *args: Any) -> Any:
        dynamo = set_eval_frame(None)
        try:
            with DisableTorchFunction():
                return method(self, *args)
        except Exception as error:
            self.on_error(error)
        finally:
            set_eval_frame(dynamo)

    return callback


class _Callbacks:
    """What the kernel calls."""

    def __init__(self, tap: NativeTap, run: NativeTrainerRun, readers: Sequence[CallReader]) -> None:
        self.on_error = tap._on_error
        self._tap = tap
        self._run = run
        self._readers = readers

    @_callback
    def start(self, op: int, args: Sequence[Any]) -> Started | None:
        return self._run.start(self._readers[op], args) if self._tap.run is self._run else None

    @_callback
    def issued(self, started: Started, result: Any, fingerprint: Fingerprint | None, generation: int) -> None:
        self._run.issued(started, result)
        if fingerprint is not None:
            self._run.teach(started, fingerprint, generation)

    @_callback
    def raised(self, started: Started, error: Exception) -> None:
        self._run.raised(started, error)

    @_callback
    def known_call_raised(self, lane: int, sequence: int, error: Exception) -> None:
        self._run.record_error(Lane(lane), sequence, error)

    @_callback
    def follow(self, position: Position, work: Any) -> None:
        self._run.in_flight.follow(position, work)

    @_callback
    def launched(self, native_group: Any, work: Any, error: BaseException | None) -> None:
        """The kernel began the batch, and cannot follow it to its end."""
        self._run.end_batch(native_group, work, error)

    @_callback
    def waited(self, work: Any, error: BaseException | None) -> None:
        """The wait began while the kernel followed the operation, and has failed or lasted."""
        in_flight = self._run.in_flight
        if error is not None:
            in_flight.take_over()
        in_flight.waited(in_flight.find(work), error)
