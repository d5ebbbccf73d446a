"""How an operation ends on Gloo."""

from __future__ import annotations

from typing import Any

from rankwatch.hooks.backends.completion import (
    FINISHED_LATE,
    SUCCEEDED,
    UNOBSERVED,
    Completion,
    Ending,
    FollowMode,
    Operation,
)
from rankwatch.proto import ring as layout

_SUCCEEDED_IN_WAIT = Ending(layout.END, flags=layout.WAITED)


class GlooCompletion(Completion):
    """Most Works have a future. Those of sends, receives and reduce-scatter end only in `wait`.

    No done-callback: it would take the GIL on Gloo's own thread, which slows peers and can abort an exit.
    """

    counts_tags = True

    def __init__(self, native: Any) -> None:
        # The native tap asks a Work for its future under a lock, where Python code must not run.
        self._is_torchs_own = type(native).__name__ == "ProcessGroupGloo"

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        operation.work = work
        return UNOBSERVED if work is None else None

    def native_follow_mode(self, message: bool) -> FollowMode | None:
        return FollowMode.ON_HOST if self._is_torchs_own else None

    def poll(self, operation: Operation) -> Ending | int:
        future = _future(operation)
        if future and future.done():
            try:
                future.value()
            except Exception as error:
                return Ending(layout.FAILED, str(error))
            return _SUCCEEDED_IN_WAIT if operation.waited_at_once else SUCCEEDED
        if operation.blocked:
            return layout.WAITED | layout.BLOCKING
        hidden = 0 if future else layout.END_HIDDEN
        if operation.is_held_by_caller():
            return hidden | layout.POSTED
        # Only C++ can wait on it now, unseen. Holding it longer would keep its tensors alive.
        return UNOBSERVED if hidden and operation.has_reached_caller() else hidden

    def after_wait(self, operation: Operation, error: BaseException | None) -> Ending | None:
        if error is None:
            if operation.waited_at_once:
                return _SUCCEEDED_IN_WAIT
            return SUCCEEDED if _future(operation) else FINISHED_LATE
        future = _future(operation)
        # A `wait(timeout)` that runs out leaves the collective going.
        return None if future and not future.done() else Ending(layout.FAILED, str(error))


def _future(operation: Operation) -> Any:
    # The calling thread may end the operation, and drop its Work, at any moment.
    if operation.future is None and (work := operation.work) is not None:
        try:
            operation.future = work.get_future()
        except RuntimeError:
            operation.future = False
    return operation.future
