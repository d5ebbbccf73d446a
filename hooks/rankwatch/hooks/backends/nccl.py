"""How an operation ends on NCCL: when its watchdog has seen the GPU finish it, or has failed it.

Nothing here calls CUDA. A Work's `get_future()` is ready at enqueue and `is_completed()` can hang with the
GIL held, so an end is read from the result future, or from the status dump where there is no Work.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from rankwatch.common.failures import FailureCode
from rankwatch.hooks.backends.completion import (
    FINISHED_LATE,
    MAX_HIDDEN,
    UNOBSERVED,
    Completion,
    Ending,
    FollowMode,
    Operation,
)
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.backends.nccl_status import Message, Status
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.process.warn import warn_of_loss
from rankwatch.proto import ring as layout

BACKEND_NAMES = ("nccl", "nccl2", "nccl-lazy")

_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = "2000"  # torch's own default from 2.11 on
_TIMEOUT, _COMMUNICATION, _REMOTE = 1, 2, 3
# A few of the watchdog's cycles, which are 100 ms on the first backend and a second on the others.
_PATIENCE_SECONDS = {"nccl": 0.3}
_LONG_PATIENCE_SECONDS = 1.5
# Ranks that issued a collective together reach its timeout within this time of each other.
_TIMEOUTS_APART_SECONDS = 1.0

# By the values of torch's WorkResult and ErrorType, which agree.
_ERRORS = {
    _TIMEOUT: (FailureCode.TIMEOUT, "the NCCL watchdog caught a timeout"),
    _COMMUNICATION: (FailureCode.COMMUNICATION, "the NCCL watchdog caught a communication error"),
    _REMOTE: (FailureCode.REMOTE, "the NCCL watchdog heard of an error on another rank"),
}


def prepare_environment() -> None:
    """Before the first group: synchronous collectives show their end only with Flight Recorder on."""
    if torch_internals.NULL_WORK_WITHOUT_RECORDER and not any(map(os.environ.get, _RECORDER_VARIABLES)):
        os.environ[_RECORDER_VARIABLES[0]] = _RECORDER_ENTRIES  # torch warns of the older name


def has_watchdog() -> bool:
    value = next(filter(None, map(os.environ.get, _BLOCKING_WAIT_VARIABLES)), "")
    return value.lower() not in ("1", "y", "yes", "t", "true")


class NcclCompletion(Completion):
    runs_on_device = True

    def __init__(self, group: Any, native: Any, observable: bool, watched_from_start: bool) -> None:
        self.counts_only_collectives = self.batches_collectives = native.name() == "nccl"
        self.is_lazy = torch_internals.makes_communicator_at_first_use(group, native)
        self._native = native
        self._observable = observable and has_watchdog()
        counter = torch_internals.backend_counter(native) if hasattr(native, "uid") else None
        self.status = Status(str(native.uid), counter, watched_from_start) if counter else None
        self.has_status = self.status is not None
        self.collect: Callable[[], None] = lambda: (
            None
        )  # what the native tap has seen of messages and batches
        self._get_error = getattr(native, "get_error", None)  # 2.7 on
        self._patience = _PATIENCE_SECONDS.get(native.name(), _LONG_PATIENCE_SECONDS)
        self._last_batch: tuple[tuple[int, int], Message] | None = None
        self._error = 0
        self._error_reported = False

    def shares_communicator(self, batched: bool) -> bool:
        if self.status:
            return batched or not (self.is_lazy or torch_internals.PAIRS_ALWAYS_HAVE_COMMUNICATORS)
        return batched or bool(self._native.name() != "nccl-lazy")

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        if not self._observable:
            return UNOBSERVED
        if work is not None:
            try:
                operation.future = torch_internals.result_future(work)
            except (AttributeError, RuntimeError) as error:
                warn_of_loss("the ends of NCCL operations", error)
                self._observable = False
                return UNOBSERVED
        if operation.message:
            return self._follow_message(operation, work)
        if self.status and (operation.batch or operation.coalesced):
            self.status.add_batches(operation.backend_sequence, operation.backend_sequence)
        return None if self.status or operation.future is not None else UNOBSERVED

    def note_captured_message(self) -> None:
        if self.status:
            self.status.add_uncounted_message(captured=True)

    def native_follow_mode(self, message: bool) -> FollowMode | None:
        return FollowMode.ON_DEVICE if self._observable else FollowMode.UNOBSERVED

    @property
    def patience(self) -> float:
        """How long the native tap may see no operation end, before `poll` must look at each."""
        return 0 if self._error else self._patience

    @property
    def finished(self) -> int:
        """All collectives up to this number of the backend's are over."""
        return self.status.finished if self.status else 0

    def note_finished(self, number: int) -> None:
        if status := self.status:
            status.finished = max(status.finished, number)

    def refresh(self) -> None:
        if self.status:
            self.status.update(self.has_failed, self.collect)
        else:
            self.collect()
            self.has_failed()

    def has_failed(self) -> bool:
        self._error = int(self._get_error()) if self._get_error else 0
        return bool(self._error)

    def poll(self, operation: Operation) -> Ending | int:
        if operation.work is not None and (operation.is_held_by_caller() or operation.has_reached_caller()):
            operation.weaken()
        future = operation.future
        if future and future.done():
            return self._ending_of(operation, int(future.value()))
        if not operation.message and 0 < operation.backend_sequence <= self.finished:
            return FINISHED_LATE
        if self._error and not self._error_reported and (failure := self._groups_failure(operation)):
            return failure
        if self.status and future is None:
            return self._poll_status(self.status, operation)
        batched = layout.BATCHED if operation.batch not in (None, operation) else 0
        if operation.waited:
            return batched | layout.WAITED
        return batched | (layout.POSTED if operation.handle and operation.handle() is not None else 0)

    def after_wait(self, operation: Operation, error: BaseException | None) -> Ending | None:
        """A wait only orders streams, so returning from it is no end."""
        operation.weaken()
        if self.status and operation.status_entry:
            self.status.note_wait(operation.status_entry)
        return Ending(layout.FAILED, str(error)) if error else None

    def _follow_message(self, operation: Operation, work: Any) -> Ending | None:
        if status := self.status:
            if work is None and not operation.batch:
                status.add_uncounted_message(captured=False)
            else:
                operation.status_entry = self._status_entry(status, operation, work)
                operation.backend_sequence = operation.status_entry.number
        # Whether the rank waits for a message shows only on this very object. It is let go in that wait, at
        # the thread's next call or at the next poll, since it keeps the tensor alive.
        operation.work = work
        return UNOBSERVED if work is None else None

    def _status_entry(self, status: Status, operation: Operation, work: Any) -> Message:
        """The messages of a batch share one number."""
        batch = (operation.batch.lane.id, operation.batch.sequence) if operation.batch else None
        if self._last_batch and self._last_batch[0] == batch:
            return self._last_batch[1]
        in_order = self.shares_communicator(operation.batch is not None)
        entry = status.add_message(torch_internals.work_number(work), in_order, operation.future)
        self._last_batch = (batch, entry) if batch else None
        return entry

    def _poll_status(self, status: Status, operation: Operation) -> Ending | int:
        if status.is_missing(operation.issued_at):
            return UNOBSERVED
        STATUS_DUMP.wanted = True
        if status.may_hide(operation.backend_sequence):
            too_old = operation.backend_sequence <= status.issued() - MAX_HIDDEN
            return UNOBSERVED if too_old else layout.END_HIDDEN
        return layout.END_HIDDEN if STATUS_DUMP.is_suspended else 0

    def _ending_of(self, operation: Operation, result: int) -> Ending:
        if self.status and operation.status_entry:
            self.status.retire(operation.status_entry)
        if result:
            return self._failure(operation, result)
        if not operation.message:
            self.note_finished(operation.backend_sequence)
        return FINISHED_LATE

    def _groups_failure(self, operation: Operation) -> Ending | None:
        """The group keeps only its first error, which may be a peer's timeout a moment before this rank's."""
        if self._error != _REMOTE:
            return self._failure(operation, self._error) if operation.future is None else None
        left = operation.issued_at + torch_internals.backend_timeout_seconds(self._native) - monotonic()
        if left > _TIMEOUTS_APART_SECONDS:
            return self._failure(operation, _REMOTE)
        return self._failure(operation, _TIMEOUT) if left <= 0 else None

    def _failure(self, operation: Operation, result: int) -> Ending:
        self._error_reported = True
        code, text = _ERRORS.get(result, (FailureCode.COMMUNICATION, "the NCCL watchdog failed it"))
        number = f" (SeqNum={operation.backend_sequence})" if operation.backend_sequence else ""
        return Ending(layout.FAILED, text + number, code)
