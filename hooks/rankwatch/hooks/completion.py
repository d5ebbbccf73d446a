"""How each backend tells that an operation has ended."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from rankwatch.hooks.recorder import Lane
from rankwatch.proto import ring as layout

# After this long, a call has surely handed its Work to its caller.
_HANDOVER_SECONDS = 0.5


class Operation:
    """An operation that its backend has taken and that has not ended."""

    __slots__ = (
        "backend_sequence",
        "blocked",
        "completion",
        "future",
        "handed_over",
        "issued_at",
        "lane",
        "reported_flags",
        "sequence",
        "waited",
        "work",
    )

    def __init__(self, lane: Lane, sequence: int, completion: Completion) -> None:
        self.lane = lane
        self.sequence = sequence
        self.completion = completion
        self.backend_sequence = 0
        self.issued_at = monotonic()
        self.work: Any = None
        self.future: Any = None
        self.waited = False
        self.blocked = False
        self.handed_over = False
        self.reported_flags = -1


@dataclass(frozen=True)
class Ending:
    kind: int
    error: str = ""


SUCCEEDED = Ending(layout.END)
UNOBSERVED = Ending(layout.UNOBSERVED)


class Completion(Protocol):
    """One backend's ways. No method may block, communicate or touch a device."""

    counts_tags: bool  # sends and receives pair up by tag
    counts_only_collectives: bool  # of the backend's own sequence number

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        """On the calling thread, with the backend's Work or None. Returns the ending if it is known."""

    def poll(self, operation: Operation) -> Ending | int:
        """On the polling thread. Returns the ending, or the flags of a PENDING event."""

    def after_wait(self, operation: Operation, error: Exception | None) -> Ending | None:
        """`Work.wait` has returned or raised."""


class GlooCompletion:
    """Most Works have a future. Those of sends, receives and reduce-scatter end only in `wait`.

    No done-callback: it would take the GIL on Gloo's own thread, which slows peers and can abort an exit.
    """

    counts_tags = True
    counts_only_collectives = False

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        operation.work = work
        return UNOBSERVED if work is None else None

    def poll(self, operation: Operation) -> Ending | int:
        future = self._future(operation)
        if future and future.done():
            try:
                future.value()
            except Exception as error:
                return Ending(layout.FAILED, str(error))
            return SUCCEEDED
        if operation.blocked:
            return layout.WAITED | layout.BLOCKING
        hidden = 0 if future else layout.END_HIDDEN
        if sys.getrefcount(operation.work) > _UNSHARED_REFERENCES:
            return hidden | layout.POSTED
        # Only C++ can wait on it now, unseen. Holding it longer would keep its tensors alive.
        if hidden and (operation.handed_over or monotonic() - operation.issued_at > _HANDOVER_SECONDS):
            return UNOBSERVED
        return hidden

    def after_wait(self, operation: Operation, error: Exception | None) -> Ending | None:
        if error is None:
            return SUCCEEDED
        future = self._future(operation)
        # A `wait(timeout)` that runs out leaves the collective going.
        return None if future and not future.done() else Ending(layout.FAILED, str(error))

    @staticmethod
    def _future(operation: Operation) -> Any:
        if operation.future is None:
            try:
                operation.future = operation.work.get_future()
            except RuntimeError:
                operation.future = False
        return operation.future


class UnobservedCompletion:
    """For a backend whose ends we cannot see. Its starts are still compared across ranks."""

    counts_tags = False

    def __init__(self, counts_only_collectives: bool) -> None:
        self.counts_only_collectives = counts_only_collectives

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        return UNOBSERVED

    def poll(self, operation: Operation) -> Ending | int:
        return UNOBSERVED

    def after_wait(self, operation: Operation, error: Exception | None) -> Ending | None:
        return UNOBSERVED


def completion_for(backend_name: str) -> Completion:
    if backend_name == "gloo":
        return GlooCompletion()
    return UnobservedCompletion(counts_only_collectives=backend_name == "nccl")


def _count_unshared_references() -> int:
    """Measured, because Python versions differ in what a call itself adds."""
    operation = Operation(Lane(0), 0, GlooCompletion())
    operation.work = object()
    return sys.getrefcount(operation.work)


_UNSHARED_REFERENCES = _count_unshared_references()
