"""The operations that have not ended yet. Whichever thread first sees an end records it."""

from __future__ import annotations

import threading
from typing import Any

from rankwatch.hooks.completion import UNOBSERVED, Ending, Operation
from rankwatch.hooks.recorder import Recorder
from rankwatch.proto import ring as layout
from rankwatch.proto.failures import classify

MAX_IN_FLIGHT = 16_384


class InFlight:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By the id of the Work, which the operation keeps alive.
        self._operations: dict[int, Operation] = {}
        self._this_thread = threading.local()

    def add(self, operation: Operation, work: Any) -> None:
        ending = operation.completion.follow(operation, work)
        if ending or len(self._operations) >= MAX_IN_FLIGHT:
            self._record(operation, ending or UNOBSERVED)
            return
        if previous := self._operations.get(getattr(self._this_thread, "last_work", 0)):
            previous.handed_over = True
        self._this_thread.last_work = id(work)
        self._operations[id(work)] = operation

    def find(self, work: Any) -> Operation | None:
        return self._operations.get(id(work))

    def waited(self, operation: Operation, error: Exception | None) -> None:
        if ending := operation.completion.after_wait(operation, error):
            self._end(operation, ending)

    def poll(self) -> bool:
        """Record what has changed. True if an operation had ended with nobody waiting on it."""
        found = False
        for operation in list(self._operations.values()):
            state = operation.completion.poll(operation)
            if isinstance(state, Ending):
                found = found or not operation.blocked
                self._end(operation, state)
            elif state != operation.reported_flags:
                operation.reported_flags = state
                self._recorder.pending(operation.lane, operation.sequence, operation.backend_sequence, state)
        return found

    def release(self, lanes: set[int] | None = None) -> None:
        """Let go of the Works, which would keep a destroyed group's connections open."""
        self.poll()
        for operation in list(self._operations.values()):
            if lanes is None or operation.lane.id in lanes:
                self._end(operation, UNOBSERVED)

    def _end(self, operation: Operation, ending: Ending) -> None:
        if self._operations.pop(id(operation.work), None) is not None:
            self._record(operation, ending)

    def _record(self, operation: Operation, ending: Ending) -> None:
        position = operation.lane, operation.sequence, operation.backend_sequence
        if ending.kind == layout.FAILED:
            self._recorder.fail(*position, classify(ending.error), ending.error)
        else:
            self._recorder.end(ending.kind, *position)
