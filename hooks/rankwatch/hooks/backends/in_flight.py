"""The operations that have not ended yet. Whichever thread first sees an end records it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from rankwatch.common.failures import classify
from rankwatch.hooks.backends.completion import FINISHED_LATE, MAX_IN_FLIGHT, UNOBSERVED, Ending, Operation
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.backends.replays import Replays
from rankwatch.hooks.process import threads
from rankwatch.hooks.process.exceptions import raised_by_signal_handler
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.proto import ring as layout

_ISSUED_AT = operator.attrgetter("issued_at")
_KEPT_WHILE_DRAINING = layout.BATCHED | layout.REACHED | layout.NOT_REACHED


class InFlight:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.replays = Replays(recorder)
        self._operations: dict[Operation, bool] = {}
        self.by_work: dict[int, Sequence[Operation]] = {}
        self.launching: dict[object, Sequence[Operation]] = {}  # batches that a thread is launching
        self._draining: list[set[int]] = []  # the lanes of groups that are being shut down
        self._this_thread = threads.local()
        self._polling = threads.RLock()

    def add(self, operations: Sequence[Operation], work: Any) -> None:
        """Operations that share one Work: a single one, or a coalesced batch."""
        for previous in getattr(self._this_thread, "last", ()):
            previous.handed_over = True
            if previous.completion.runs_on_device:
                previous.weaken()
        self._this_thread.last = operations
        self._follow(operations, work)

    def _follow(self, operations: Sequence[Operation], work: Any) -> None:
        for operation in operations:
            ending = operation.completion.follow(operation, work)
            if ending or len(self._operations) >= MAX_IN_FLIGHT:
                self._record(operation, ending or UNOBSERVED)
                continue
            if operation.work is not None:
                operation.work_id = self._identify(operation)
                self.by_work[operation.work_id] = operations
            self._operations[operation] = True

    def _identify(self, operation: Operation) -> int:
        """The key by which a wait on its Work finds it."""
        return id(operation.work)

    def on_devices(self) -> list[Operation]:
        """The oldest first."""
        return sorted(
            (each for each in list(self._operations) if each.completion.runs_on_device), key=_ISSUED_AT
        )

    def find(self, work: Any) -> Sequence[Operation]:
        # An id is used again once its object is freed.
        found = self.by_work.get(id(work), ())
        if len(found) == 1 and found[0].work is work:
            return found
        return [each for each in found if each.work is work or (each.handle and each.handle() is work)]

    def waited(self, operations: Sequence[Operation], error: BaseException | None) -> None:
        """`Work.wait` has returned or raised."""
        try:
            # A TypeError is a bad argument to `wait`, and says nothing of the operation.
            if error is None or not (isinstance(error, TypeError) or raised_by_signal_handler(error)):
                for operation in operations:
                    if ending := operation.completion.after_wait(operation, error):
                        self._end(operation, ending)
        finally:
            for operation in operations:
                operation.blocked = False

    def poll(self) -> bool:
        """Record what has changed. True if an end that could be timed well had nobody waiting on it."""
        STATUS_DUMP.read_if_wanted()  # outside the lock, for which `Work.wait` may be waiting
        with self._polling:
            return self._poll()

    def take_over(self) -> None:
        """Have Python follow every operation from here on."""

    def begin_drain(self, lanes: set[int]) -> None:
        """While a group's shutdown waits for the GPU, its watchdog retires nothing."""
        if lanes:
            self._draining.append(lanes)
            self.take_over()

    def end_drain(self, lanes: set[int], finished: bool) -> None:
        if lanes:
            self.release(lanes, FINISHED_LATE if finished else UNOBSERVED)
            self._draining.remove(lanes)

    def _poll(self) -> bool:
        found = False
        operations = sorted(self._operations, key=_ISSUED_AT)
        for completion in {operation.completion for operation in operations}:
            completion.refresh()
        for operation in operations:
            state = operation.completion.poll(operation) if operation in self._operations else None
            if isinstance(state, Ending):
                found = found or not (operation.blocked or operation.completion.runs_on_device)
                self._end(operation, state)
            elif state is not None:
                state |= arrival.flags() if (arrival := operation.arrival) else 0
                self._report(operation, self._while_draining(operation, state) if self._draining else state)
        # The first use of a connection blocks the launch until the peer comes.
        for batch in list(self.launching.values()):
            for operation in batch:
                self._report(operation, layout.BLOCKING | (0 if operation is batch[0] else layout.BATCHED))
        self.replays.report()
        return found

    def _while_draining(self, operation: Operation, flags: int) -> int:
        """Other groups' operations are hidden too, since they may be queued behind unseen progress."""
        if any(operation.lane.id in lanes for lanes in list(self._draining)):
            flags = flags & _KEPT_WHILE_DRAINING | layout.WAITED | layout.BLOCKING
        return flags | layout.END_HIDDEN if operation.completion.runs_on_device else flags

    def _report(self, operation: Operation, flags: int) -> None:
        if flags != operation.reported_flags:
            operation.reported_flags = flags
            position = operation.lane, operation.sequence, operation.backend_sequence
            self._recorder.note(layout.PENDING, *position, flags)

    def release(self, lanes: set[int] | None = None, ending: Ending = UNOBSERVED) -> None:
        """Let go of the Works, which would keep a destroyed group's connections open."""
        self.poll()
        self.replays.release(lanes)
        for operation in list(self._operations):
            if lanes is None or operation.lane.id in lanes:
                self._end(operation, ending)

    def _end(self, operation: Operation, ending: Ending) -> None:
        if self._operations.pop(operation, False):
            if operation in self.by_work.get(operation.work_id, ()):
                self.by_work.pop(operation.work_id, None)
            self._record(operation, ending)

    def _record(self, operation: Operation, ending: Ending) -> None:
        position = operation.lane, operation.sequence, operation.backend_sequence
        if ending.kind == layout.FAILED:
            self._recorder.fail(*position, ending.code or classify(ending.error), ending.error)
        else:
            self._recorder.end(ending.kind, *position, flags=ending.flags)
        # The thread's last operation outlives its end, and must not keep a tensor alive.
        operation.work, operation.future = None, False
        operation.batch = None  # the first of a batch is its own, a cycle that only a collection would free
