"""The hot path: a kernel on each c10d op, a wrapper of `Work.wait`, and a count of optimizer steps."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.hooks.backends.in_flight import InFlight
from rankwatch.hooks.backends.timed_waits import Sample
from rankwatch.hooks.compat import reduce_ops, torch_internals
from rankwatch.hooks.compat.patches import Function, Patches
from rankwatch.hooks.compat.torch_internals import KEYS_AFTER_TAP, DisableTorchFunction, set_eval_frame
from rankwatch.hooks.process import threads
from rankwatch.hooks.process.warn import optional_feature, warn_once
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.hooks.taps.caller_frame import forwarder
from rankwatch.hooks.taps.calls import CallReader, call_readers, unreadable_ops
from rankwatch.hooks.taps.checkpoints import Checkpoints
from rankwatch.hooks.taps.device_calls import DeviceCalls, functional_batch
from rankwatch.hooks.taps.run import OnError, TrainerRun
from rankwatch.hooks.taps.unseen_libraries import UnseenLibraries
from rankwatch.proto.ring import Ring


class Tap:
    """Passes every call through. While `run` is set, it also records them there."""

    name = "python"

    def __init__(self, on_error: OnError) -> None:
        self.run: TrainerRun | None = None
        self.sees_device_calls = False
        self._on_error = on_error
        self._library: torch.library.Library | None = None
        self._functional_library: torch.library.Library | None = None
        self._unseen: UnseenLibraries | None = None
        self._step_hook: Any = None
        self._checkpoints: Checkpoints | None = None
        self._patches = Patches()

    @property
    def attached(self) -> bool:
        return self._library is not None

    def attach(self) -> None:
        self._library = torch.library.Library("c10d", "IMPL")
        readers = list(call_readers())
        self._register(readers)
        with optional_feature("new kinds of collectives"):
            for name, op in unreadable_ops([reader.name for reader in readers]).items():
                self._implement(name, self._blind_kernel(name, op))
        self._patches.wrap(dist.Work, "wait", self._wait)
        device_calls = DeviceCalls(lambda: self.run, self._contained)
        self.sees_device_calls = device_calls.attach(self._patches, self._shortcut)
        with optional_feature("batches of functional sends and receives"):
            self._wrap_functional_batch(device_calls)
        with optional_feature("the use of symmetric memory, torchcomms and backend objects"):
            self._unseen = UnseenLibraries(lambda: self.run, self._contained)
        self._checkpoints = Checkpoints(lambda: self.run, self._contained, self._enter_phase)
        with optional_feature("reduce ops"):
            reduce_ops.attach(self._patches)
        with optional_feature("optimizer steps"):
            from torch.optim.optimizer import register_optimizer_step_post_hook

            self._step_hook = register_optimizer_step_post_hook(self._count_step())

    def detach(self) -> None:
        self.run = None
        self._patches.undo()
        for part in (self._checkpoints, self._unseen):
            if part is not None:
                part.detach()
        if self._step_hook is not None:
            self._step_hook.remove()
        for library in filter(None, (self._library, self._functional_library)):
            torch_internals.remove_kernels(library)
        self._library = self._functional_library = self._step_hook = self._checkpoints = self._unseen = None

    def new_run(
        self, ring: Ring, hello: dict[str, Any], groups_made: int, timing_period: int | None
    ) -> TrainerRun:
        run = self._new_run(ring, timing_period)
        run.announce(hello | {"tap": self.name}, groups_made)
        for reason in self._unseen.in_use if self._unseen else ():
            run.recorder.blind_spot(reason)
        return run

    def _new_run(self, ring: Ring, timing_period: int | None) -> TrainerRun:
        recorder = Recorder(ring)
        return TrainerRun(
            recorder,
            InFlight(recorder),
            self.sees_device_calls,
            timing_period,
            self._on_error,
            threads.Event(),
        )

    def _register(self, readers: Sequence[CallReader]) -> None:
        for reader in readers:
            self._implement(reader.name, self._kernel(reader))

    def _shortcut(self, purpose: str, original: Function, wrapper: Function) -> Function:
        return wrapper

    def _enter_phase(self, phase: str) -> None:
        """Of a checkpoint, on this thread. Empty once it is over."""

    def _wrap_functional_batch(self, device_calls: DeviceCalls) -> None:
        if op := torch_internals.functional_batch_op():
            redispatch = torch_internals.hide_from_dynamo(
                lambda keyset, *args, **kwargs: op.redispatch(keyset & KEYS_AFTER_TAP, *args, **kwargs)
            )
            self._functional_library = torch.library.Library(op.namespace, "IMPL")
            kernel = device_calls.around(functional_batch, redispatch)
            self._functional_library.impl(op, kernel, "BackendSelect", with_keyset=True)

    def _implement(self, name: str, kernel: Callable[..., Any]) -> None:
        assert self._library is not None
        self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _kernel(self, reader: CallReader) -> Callable[..., Any]:
        redispatch = torch_internals.redispatcher(reader.dispatcher_op)

        @torch_internals.hide_from_dynamo
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            # Dynamo would otherwise trace our helpers, and add graph breaks to compiled models.
            dynamo = set_eval_frame(None)
            try:
                run, started = self.run, None
                if run is not None:
                    try:
                        with DisableTorchFunction():
                            started = run.start(reader, args)
                    except Exception as error:
                        self._on_error(error)
                if run is None or started is None:
                    return redispatch(keyset & KEYS_AFTER_TAP, *args, **kwargs)
                on_device = started.backend.completion.runs_on_device
                try:
                    if on_device:
                        forward = forwarder(sys._getframe().f_back, reader.name)
                        result = forward(redispatch, keyset & KEYS_AFTER_TAP, *args, **kwargs)
                    else:
                        result = redispatch(keyset & KEYS_AFTER_TAP, *args, **kwargs)
                except BaseException as error:
                    if on_device and (traceback := error.__traceback__) and traceback.tb_next:
                        traceback.tb_next = traceback.tb_next.tb_next  # the caller is not to show twice
                    self._contained(run.raised, started, error)
                    raise
                try:
                    run.issued(started, result)
                except Exception as error:
                    self._on_error(error)
                return result
            finally:
                set_eval_frame(dynamo)

        return kernel

    def _blind_kernel(self, name: str, dispatcher_op: Any) -> Callable[..., Any]:
        @torch_internals.hide_from_dynamo
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if run := self.run:
                warn_once(
                    "unreadable", f"c10d::{name} cannot be seen on this version of torch; the rest is watched"
                )
                self._contained(
                    run.recorder.blind_spot, f"it calls c10d::{name}, which this release cannot read"
                )
            return dispatcher_op.redispatch(keyset & KEYS_AFTER_TAP, *args, **kwargs)

        return kernel

    def _wait(self, native_wait: Callable[..., Any]) -> Callable[..., Any]:
        @torch_internals.never_inline
        @functools.wraps(native_wait)
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            dynamo = set_eval_frame(None)
            try:
                run = self.run
                if run and run.observer and (sample := run.observer.waits.take(work)):
                    return self._timed_wait(sample, native_wait, work, *args, **kwargs)
                operations = run.in_flight.find(work) if run else ()
                if not run or not operations:
                    return native_wait(work, *args, **kwargs)
                for operation in operations:
                    operation.begin_wait()
                try:
                    result = native_wait(work, *args, **kwargs)
                except BaseException as error:
                    self._contained(run.in_flight.waited, operations, error)
                    raise
                else:
                    self._contained(run.in_flight.waited, operations, None)
                    return result
                finally:
                    for operation in operations:  # also if a signal handler raises before `waited` begins
                        operation.blocked = False
            finally:
                set_eval_frame(dynamo)

        return wait

    def _timed_wait(self, sample: Sample, native_wait: Function, *args: Any, **kwargs: Any) -> Any:
        self._contained(sample.start)
        try:
            return native_wait(*args, **kwargs)
        finally:
            self._contained(sample.stop)

    def _count_step(self) -> Callable[..., None]:
        """Several optimizers make one step together, so the next begins when one of them steps again."""
        stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        @torch_internals.hide_from_dynamo
        def count_step(optimizer: Any, *_: Any) -> None:
            # Traced into a compiled optimizer, the changing count would recompile it at every step.
            if not torch.compiler.is_dynamo_compiling() and self.run is not None:
                if id(optimizer) in stepped or not stepped:
                    stepped.clear()
                    self.run.recorder.count_optimizer_steps(1)
                stepped[id(optimizer)] = optimizer

        return count_step

    def _contained(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self._on_error(error)
