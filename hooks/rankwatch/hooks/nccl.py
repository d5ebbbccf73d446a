"""How an operation ends on NCCL: when its watchdog has seen the GPU finish it, or has failed it.

Nothing here calls CUDA. A Work's `get_future()` is ready at enqueue and `is_completed()` can hang with the
GIL held, so an end is read from the result future, or from the status dump where there is no Work.
"""

from __future__ import annotations

import json
import os
from collections import deque
from time import monotonic
from typing import Any

from rankwatch.hooks import torch_internals
from rankwatch.hooks.completion import UNOBSERVED, Completion, Ending, Operation
from rankwatch.hooks.warn import optional_feature, warn_of_loss
from rankwatch.proto import ring as layout
from rankwatch.proto.failures import FailureCode

BACKEND_NAMES = ("nccl", "nccl2", "nccl-lazy")

_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = "2000"  # torch's own default from 2.11 on
_STATUS_SECONDS = 0.04
_MAX_MESSAGES = 16_384

_FINISHED = Ending(layout.END, flags=layout.COARSE)
# By the values of torch's WorkResult and ErrorType, which agree.
_ERRORS = {
    1: (FailureCode.TIMEOUT, "the NCCL watchdog caught a timeout"),
    2: (FailureCode.COMMUNICATION, "the NCCL watchdog caught a communication error"),
    3: (FailureCode.REMOTE, "the NCCL watchdog heard of an error on another rank"),
}


def prepare_environment() -> None:
    """Before the first group: synchronous collectives show their end only with Flight Recorder on."""
    if torch_internals.NULL_WORK_WITHOUT_RECORDER and not any(map(os.environ.get, _RECORDER_VARIABLES)):
        os.environ[_RECORDER_VARIABLES[-1]] = _RECORDER_ENTRIES


def has_watchdog() -> bool:
    value = next(filter(None, map(os.environ.get, _BLOCKING_WAIT_VARIABLES)), "")
    return value.lower() not in ("1", "y", "yes", "t", "true")


class _Statuses:
    """The last sequence number that each backend's watchdog retired. One dump serves all of them."""

    def __init__(self) -> None:
        self.read_at = 0.0
        self._by_uid: dict[str, Any] = {}

    def last_completed(self, uid: str) -> int | None:
        if (now := monotonic()) - self.read_at >= _STATUS_SECONDS:
            self.read_at, self._by_uid = now, {}
            with optional_feature("the ends of synchronous NCCL collectives"):
                self._by_uid = json.loads(torch_internals.nccl_status_json())["pg_status"]
        status = self._by_uid.get(uid)
        return int(status["last_completed_collective"]) if status else None


_STATUSES = _Statuses()


class NcclCompletion(Completion):
    runs_on_device = True

    def __init__(self, native: Any, observable: bool, watched_from_start: bool) -> None:
        self.counts_only_collectives = native.name() == "nccl"
        self._observable = observable and has_watchdog()
        self._uid = str(getattr(native, "uid", ""))
        self._get_error = getattr(native, "get_error", None)  # 2.7 on
        self._error = 0
        self._error_reported = False
        self._finished = 0  # the highest of the backend's collective numbers known to be finished
        self._status_missing_at = self._status_read_at = self._overwritten_at = 0.0
        # Sends and receives have numbers of their own, and write them into the same status.
        self._messages_issued = 0
        self._messages_counted = watched_from_start
        self._messages: deque[tuple[int, Any]] = deque(maxlen=_MAX_MESSAGES)
        self._retired_messages: set[int] = set()
        self._seen_in_status: set[int] = set()

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        if not self._observable:
            return UNOBSERVED
        if work is None:
            return UNOBSERVED if operation.message or not self._uid else None
        try:
            operation.future = torch_internals.result_future(work)
        except (AttributeError, RuntimeError) as error:
            warn_of_loss("the ends of NCCL operations", error)
            self._observable = False
            return UNOBSERVED
        if operation.message:
            # Whether the rank waits for a message shows only on this very object. It is let go at the
            # thread's next call or the next poll, since it keeps the tensor alive.
            operation.work = work
            if operation.batch in (None, operation):
                self._messages_issued += 1
                self._messages.append((self._messages_issued, operation.future))
            if self.counts_only_collectives:
                operation.backend_sequence = self._messages_issued if self._messages_counted else 0
        return None

    def refresh(self) -> None:
        # In this order: a future is set before its status is written, and an error before either.
        last = _STATUSES.last_completed(self._uid) if self._uid else None
        retired = self._sweep_messages()
        self._error = int(self._get_error()) if self._get_error else 0
        self._retired_messages |= retired
        if _STATUSES.read_at == self._status_read_at:
            return
        self._status_read_at = _STATUSES.read_at
        if last is None:
            self._status_missing_at = _STATUSES.read_at
            self._retired_messages.clear()
            return
        if self._messages_issued and not self._messages_counted:
            self._overwritten_at = monotonic()
        elif last not in self._retired_messages and not self._error:
            self._finished = max(self._finished, last)
        elif last in self._retired_messages and last not in self._seen_in_status:
            self._overwritten_at = monotonic()
        self._seen_in_status = {last} & self._retired_messages
        self._retired_messages &= retired | {last}

    def poll(self, operation: Operation) -> Ending | int:
        if operation.work is not None and (operation.is_held_by_caller() or operation.has_reached_caller()):
            operation.weaken()
        future = operation.future
        if future and future.done():
            if result := int(future.value()):
                return self._failure(operation, result)
            if not operation.message and self.counts_only_collectives:
                self._finished = max(self._finished, operation.backend_sequence)
            return _FINISHED
        # One communicator runs its collectives in order.
        if not operation.message and 0 < operation.backend_sequence <= self._finished:
            return _FINISHED
        if self._error and not self._error_reported and (future is None or self._error == 3):
            return self._failure(operation, self._error)
        if future is None:
            # A little later than the call, by when the backend has surely registered its status.
            if (
                self._status_missing_at > operation.issued_at + _STATUS_SECONDS
                and operation.reported_flags >= 0
            ):
                return UNOBSERVED
            return layout.END_HIDDEN if self._overwritten_at > operation.issued_at else 0
        batched = layout.BATCHED if operation.batch not in (None, operation) else 0
        if operation.waited:
            return batched | layout.WAITED
        return batched | (layout.POSTED if operation.handle and operation.handle() is not None else 0)

    def after_wait(self, operation: Operation, error: Exception | None) -> Ending | None:
        """A wait only orders streams, so returning from it is no end."""
        operation.weaken()
        return Ending(layout.FAILED, str(error)) if error else None

    def _sweep_messages(self) -> set[int]:
        retired = set()
        for _ in range(len(self._messages)):
            number, future = self._messages.popleft()
            if future.done():
                retired.add(number)
            else:
                self._messages.append((number, future))
        return retired

    def _failure(self, operation: Operation, result: int) -> Ending:
        self._error_reported = True
        code, text = _ERRORS.get(result, (FailureCode.COMMUNICATION, "the NCCL watchdog failed it"))
        number = f" (SeqNum={operation.backend_sequence})" if operation.backend_sequence else ""
        return Ending(layout.FAILED, text + number, code)
