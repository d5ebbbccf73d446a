"""How an operation ends on NCCL: when its watchdog has seen the GPU finish it, or has failed it.

Nothing here calls CUDA. A Work's `get_future()` is ready at enqueue and `is_completed()` can hang with the
GIL held, so an end is read from the result future, or from the status dump where there is no Work.
"""

from __future__ import annotations

import os
from typing import Any

from rankwatch.hooks import torch_internals
from rankwatch.hooks.completion import UNOBSERVED, Completion, Ending, Operation, Way
from rankwatch.hooks.nccl_status import Status
from rankwatch.hooks.warn import warn_of_loss
from rankwatch.proto import ring as layout
from rankwatch.proto.failures import FailureCode

BACKEND_NAMES = ("nccl", "nccl2", "nccl-lazy")

_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = "2000"  # torch's own default from 2.11 on
_REMOTE = 3
# A few of the watchdog's cycles, which are 100 ms on the first backend and a second on the others.
_PATIENCE_SECONDS = {"nccl": 0.3}
_LONG_PATIENCE_SECONDS = 1.5

_FINISHED = Ending(layout.END, flags=layout.COARSE)
# By the values of torch's WorkResult and ErrorType, which agree.
_ERRORS = {
    1: (FailureCode.TIMEOUT, "the NCCL watchdog caught a timeout"),
    2: (FailureCode.COMMUNICATION, "the NCCL watchdog caught a communication error"),
    _REMOTE: (FailureCode.REMOTE, "the NCCL watchdog heard of an error on another rank"),
}


def prepare_environment() -> None:
    """Before the first group: synchronous collectives show their end only with Flight Recorder on."""
    if torch_internals.NULL_WORK_WITHOUT_RECORDER and not any(map(os.environ.get, _RECORDER_VARIABLES)):
        os.environ[_RECORDER_VARIABLES[-1]] = _RECORDER_ENTRIES


def has_watchdog() -> bool:
    value = next(filter(None, map(os.environ.get, _BLOCKING_WAIT_VARIABLES)), "")
    return value.lower() not in ("1", "y", "yes", "t", "true")


class NcclCompletion(Completion):
    runs_on_device = True

    def __init__(self, native: Any, observable: bool, watched_from_start: bool) -> None:
        self.counts_only_collectives = native.name() == "nccl"
        self._observable = observable and has_watchdog()
        self._status = Status(str(native.uid), watched_from_start) if hasattr(native, "uid") else None
        self._get_error = getattr(native, "get_error", None)  # 2.7 on
        self._patience = _PATIENCE_SECONDS.get(native.name(), _LONG_PATIENCE_SECONDS)
        self._error = 0
        self._error_reported = False

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        status = self._status
        has_result = work is not None or operation.future is not None
        if not self._observable or (not has_result and (operation.message or not status)):
            return UNOBSERVED
        if work is not None:
            try:
                operation.future = torch_internals.result_future(work)
            except (AttributeError, RuntimeError) as error:
                warn_of_loss("the ends of NCCL operations", error)
                self._observable = False
                return UNOBSERVED
        if not operation.message:
            if status:
                status.issued = max(status.issued, operation.backend_sequence)
            return None
        # Whether the rank waits for a message shows only on this very object. It is let go in that wait, at
        # the thread's next call or at the next poll, since it keeps the tensor alive.
        operation.work = work
        if status:
            begins = operation.batch in (None, operation)
            operation.backend_sequence = (
                status.add_message(operation.future) if begins else status.last_message
            )
        return None

    def native_way(self, message: bool) -> Way | None:
        if not self._observable:
            return Way.UNOBSERVED
        # Only Python can tell whether the caller still holds a message's Work, without holding its tensor.
        return None if message else Way.ON_DEVICE

    @property
    def patience(self) -> float:
        """How long the native tap may see no collective end, before `poll` must look at each."""
        return 0 if self._error else self._patience

    @property
    def progress(self) -> tuple[int, int]:
        """The collectives known to be over: all up to the first number, synchronous ones up to the second."""
        return (self._status.finished, self._status.passed_by_a_message) if self._status else (0, 0)

    def hear_of(self, issued: int, finished: int) -> None:
        if status := self._status:
            status.issued, status.finished = max(status.issued, issued), max(status.finished, finished)

    def refresh(self) -> None:
        if self._status:
            self._status.read(self._has_failed)
        else:
            self._has_failed()

    def poll(self, operation: Operation) -> Ending | int:
        if operation.work is not None and (operation.is_held_by_caller() or operation.has_reached_caller()):
            operation.weaken()
        future, status, number = operation.future, self._status, operation.backend_sequence
        if future and future.done():
            if result := int(future.value()):
                return self._failure(operation, result)
            if status and not operation.message:
                status.finished = max(status.finished, number)
            return _FINISHED
        # One communicator runs its collectives in order.
        if status and not operation.message and 0 < number <= status.finished:
            return _FINISHED
        if status and future is None and 0 < number <= status.passed_by_a_message:
            return _FINISHED
        if self._error and not self._error_reported and (future is None or self._error == _REMOTE):
            return self._failure(operation, self._error)
        if status and future is None:
            if status.is_missing(operation.issued_at):
                return UNOBSERVED
            return layout.END_HIDDEN if status.may_hide(number, operation.issued_at) else 0
        batched = layout.BATCHED if operation.batch not in (None, operation) else 0
        if operation.waited:
            return batched | layout.WAITED
        return batched | (layout.POSTED if operation.handle and operation.handle() is not None else 0)

    def after_wait(self, operation: Operation, error: BaseException | None) -> Ending | None:
        """A wait only orders streams, so returning from it is no end."""
        operation.weaken()
        return Ending(layout.FAILED, str(error)) if error else None

    def _has_failed(self) -> bool:
        self._error = int(self._get_error()) if self._get_error else 0
        return bool(self._error)

    def _failure(self, operation: Operation, result: int) -> Ending:
        self._error_reported = True
        code, text = _ERRORS.get(result, (FailureCode.COMMUNICATION, "the NCCL watchdog failed it"))
        number = f" (SeqNum={operation.backend_sequence})" if operation.backend_sequence else ""
        return Ending(layout.FAILED, text + number, code)
