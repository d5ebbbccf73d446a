"""Follows torch.distributed.checkpoint through its phases, whatever the planner and the storage."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.compat.after_import import AfterImport
from rankwatch.hooks.compat.patches import Function, Patches
from rankwatch.hooks.process import origins
from rankwatch.hooks.process.exceptions import leaving_fields
from rankwatch.hooks.process.warn import optional_feature
from rankwatch.hooks.taps.run import TrainerRun

THREAD_PREFIX = "AsyncCheckpointExecutor"

# torch's steps: the phase of each, and the phase that follows it, in which a rank waits for the others.
_PHASES = {
    "local_step": ("local_plan", "global_plan"),
    "global_step": ("global_plan", "global_plan"),
    "write_data": ("write", "finish"),
    "read_data": ("read", "finish"),
    "finish_checkpoint": ("finish", "finish"),
}


@dataclass
class _Checkpoint:
    operation: str
    planner: str = ""
    state_dict: Any = None
    phase: str = ""
    totals: dict[str, int] = field(default_factory=dict)
    failure: dict[str, Any] = field(default_factory=dict)


class Checkpoints:
    def __init__(
        self,
        current_run: Callable[[], TrainerRun | None],
        contained: Callable[..., None],
        on_phase: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._on_phase = on_phase
        self._current_run = current_run
        self._contained = contained
        self._patches = Patches()
        self._by_thread: dict[int, _Checkpoint] = {}
        self._logger: logging.Logger | None = None
        self._import = AfterImport(torch_internals.CHECKPOINT_PACKAGE, lambda: contained(self._attach))

    def detach(self) -> None:
        self._import.cancel()
        self._patches.undo()
        if self._logger:
            self._logger.removeFilter(self._notice_staging)

    def _attach(self) -> None:
        with optional_feature("the phases of checkpoints"):
            for operation, (module, entry) in torch_internals.checkpoint_entries().items():
                self._patches.wrap(module, entry, functools.partial(self._whole, operation, "local_plan"))
                self._patches.wrap(module, torch_internals.CHECKPOINT_STEP_DECORATOR, self._step_decorator)
            for module in torch_internals.checkpoint_modules_with_threads():
                self._patches.wrap(module, "ThreadPoolExecutor", _named_executor)
            if process := torch_internals.checkpoint_process_class():
                self._patches.wrap(process, "save", functools.partial(self._whole, "save", "subprocess"))
            self._logger = torch_internals.checkpoint_logger()
            self._logger.addFilter(self._notice_staging)

    def _whole(self, operation: str, first_phase: str, original: Function) -> Function:
        parameters = inspect.signature(original)

        @functools.wraps(original)
        def whole(*args: Any, **kwargs: Any) -> Any:
            self._contained(self._begin, operation, first_phase, parameters, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                self._contained(self._end, False)
                raise
            self._contained(self._end, True)
            return result

        return whole

    def _step_decorator(self, original: Function) -> Function:
        """torch decorates its steps anew in every call, and hides from its log what they return or raise."""

        def decorator_with(*args: Any, **kwargs: Any) -> Function:
            decorate = original(*args, **kwargs)
            return lambda step: decorate(
                self._step(step) if getattr(step, "__name__", "") in _PHASES else step
            )

        return decorator_with

    def _step(self, step: Function) -> Function:
        during, after = _PHASES[step.__name__]

        @functools.wraps(step)
        def followed(*args: Any, **kwargs: Any) -> Any:
            self._contained(self._enter, during)
            try:
                result = step(*args, **kwargs)
            except Exception as error:
                self._contained(self._note_failure, error)
                raise
            else:
                self._contained(self._count, during, result)
                return result
            finally:
                self._contained(self._enter, after)

        return followed

    def _notice_staging(self, record: logging.LogRecord) -> bool:
        """The caller of `async_save` is held for as long as it stages."""
        said: Any = record.msg
        if isinstance(said, dict) and said.get("func_name") == "async_save":
            if said.get("event") == "start":
                self._by_thread[threading.get_ident()] = _Checkpoint("save", str(said.get("planner", "")))
                self._contained(self._enter, "staging")
            else:
                if said.get("event") == "exception" and (error := sys.exc_info()[1]):
                    self._contained(self._note_failure, error)
                self._contained(self._end, False)
        return True

    def _begin(
        self, operation: str, phase: str, parameters: inspect.Signature, args: Any, kwargs: Any
    ) -> None:
        try:
            given = parameters.bind(*args, **kwargs).arguments
        except TypeError:  # the call itself is about to say so
            return
        planner = given.get("planner")
        name = type(planner).__name__ if planner is not None else f"Default{operation.title()}Planner"
        self._by_thread[threading.get_ident()] = _Checkpoint(operation, name, given.get("state_dict"))
        self._enter(phase)

    def _enter(self, phase: str) -> None:
        checkpoint = self._by_thread.get(threading.get_ident())
        if checkpoint and checkpoint.phase != phase:
            checkpoint.phase = phase
            name = origins.checkpoint_phases[threading.get_ident()] = f"{checkpoint.operation}:{phase}"
            self._on_phase(name)
            self._record(checkpoint, phase=phase)

    def _end(self, succeeded: bool) -> None:
        origins.checkpoint_phases.pop(threading.get_ident(), None)
        self._on_phase("")
        if checkpoint := self._by_thread.pop(threading.get_ident(), None):
            self._record(checkpoint, succeeded=succeeded, **checkpoint.failure)

    def _note_failure(self, error: BaseException) -> None:
        checkpoint, run = self._by_thread.get(threading.get_ident()), self._current_run()
        if checkpoint and run and not checkpoint.failure:
            checkpoint.failure = {"failed_in": checkpoint.phase, **leaving_fields(error, run.rank)}

    def _count(self, phase: str, result: Any) -> None:
        checkpoint = self._by_thread.get(threading.get_ident())
        if checkpoint is None:
            return
        try:
            if phase == "local_plan":
                sizes = _item_sizes(checkpoint, result.items)
                checkpoint.totals = {"planned_items": len(sizes), "planned_bytes": sum(sizes)}
            elif phase == "write":  # less what the global plan gave to other ranks
                checkpoint.totals["moved_bytes"] = sum(int(each.size_in_bytes) for each in result)
            elif phase == "read":
                checkpoint.totals["moved_bytes"] = checkpoint.totals.get("planned_bytes", 0)
        except (AttributeError, TypeError, ValueError):
            pass  # a planner or a storage class may return types of its own

    def _record(self, checkpoint: _Checkpoint, **fields: Any) -> None:
        if run := self._current_run():
            fields |= {name: min(max(total, 0), 2**63) for name, total in checkpoint.totals.items()}
            fields |= {"time_ns": monotonic_ns(), "operation": checkpoint.operation}
            names = {"planner": checkpoint.planner, "thread": threading.current_thread().name}
            run.recorder.log_entry(
                "checkpoint", fields | {key: printable(n, MAX_NAME_CHARS) for key, n in names.items()}
            )


def _named_executor(original: Function) -> Function:
    return functools.partial(original, thread_name_prefix=THREAD_PREFIX)


def _item_sizes(checkpoint: _Checkpoint, items: list[Any]) -> list[int]:
    """Bytes of tensors. Other objects have no size before they are serialised."""
    if checkpoint.operation == "save":
        tensors = [item.tensor_data for item in items]
        return [math.prod(t.chunk.sizes) * t.properties.dtype.itemsize if t else 0 for t in tensors]
    # An item that is to be read does not say its dtype, which its destination has.
    sizes = dict(_element_sizes(checkpoint.state_dict, ""))
    return [math.prod(item.lengths) * sizes.get(item.dest_index.fqn, 0) for item in items]


def _element_sizes(value: Any, name: str, depth: int = 16) -> list[tuple[str, int]]:
    if depth and isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        prefix = f"{name}." if name else ""
        return [each for key, part in parts for each in _element_sizes(part, f"{prefix}{key}", depth - 1)]
    return [(name, getattr(getattr(value, "dtype", None), "itemsize", 0))]
