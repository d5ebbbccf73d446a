"""The interface by which each backend tells that an operation has ended."""

from __future__ import annotations

import enum
import sys
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from rankwatch.common.failures import FailureCode
from rankwatch.hooks.ring.recorder import Lane
from rankwatch.proto import ring as layout

MAX_IN_FLIGHT = 16_384
# Collectives whose ends are hidden wait for a later one to show its end. Past this many they are unobserved.
MAX_HIDDEN = 16

# After this long, a call has surely handed its Work to its caller.
_HANDOVER_SECONDS = 0.5
# A wait this soon after the call makes the call a synchronous one. It allows for a switch of threads.
AT_ONCE_SECONDS = 0.01
# A driver that hangs leaves the last answer standing, which then counts no longer.
_ARRIVAL_HOLDS_SECONDS = 1.0


class Arrival(NamedTuple):
    """Whether the GPU had got to an operation, and when that was asked."""

    reached: bool
    at: float

    def flags(self) -> int:
        if self.reached:
            return layout.REACHED
        return layout.NOT_REACHED if monotonic() - self.at < _ARRIVAL_HOLDS_SECONDS else 0


class Operation:
    """An operation that its backend has taken and that has not ended."""

    __slots__ = (
        "arrival",
        "backend_sequence",
        "batch",
        "blocked",
        "coalesced",
        "completion",
        "future",
        "handed_over",
        "handle",
        "issued_at",
        "lane",
        "message",
        "reported_flags",
        "sequence",
        "status_entry",
        "waited",
        "waited_at_once",
        "work",
        "work_id",
    )

    def __init__(self, lane: Lane, sequence: int, completion: Completion, message: bool = False) -> None:
        self.lane = lane
        self.sequence = sequence
        self.completion = completion
        self.message = message  # a send or a receive
        self.backend_sequence = 0
        self.issued_at = monotonic()
        self.work: Any = None
        self.handle: Any = None  # a weak reference to the Work, once the strong one is dropped
        self.work_id = 0
        self.future: Any = None
        self.batch: Operation | None = None  # the first of those that were coalesced with it
        self.coalesced = False  # the backend runs this one call as a batch
        self.status_entry: Any = None
        self.arrival: Arrival | None = None
        self.waited = self.waited_at_once = self.blocked = self.handed_over = False
        self.reported_flags = -1

    def begin_wait(self) -> None:
        self.waited_at_once = not self.waited and monotonic() - self.issued_at < AT_ONCE_SECONDS
        self.waited = self.blocked = True

    def is_held_by_caller(self) -> bool:
        return sys.getrefcount(self.work) > _UNSHARED_REFERENCES

    def weaken(self) -> None:
        """Stop keeping the Work, and its tensors, alive."""
        if (work := self.work) is not None:
            self.handle, self.work = weakref.ref(work), None

    def has_reached_caller(self) -> bool:
        return self.handed_over or monotonic() - self.issued_at > _HANDOVER_SECONDS


@dataclass(frozen=True)
class Ending:
    kind: int
    error: str = ""
    code: FailureCode | None = None  # by default, what the error's text says
    flags: int = 0


SUCCEEDED = Ending(layout.END)
FINISHED_LATE = Ending(layout.END, flags=layout.COARSE)
UNOBSERVED = Ending(layout.UNOBSERVED)


class FollowMode(enum.IntEnum):
    """How the native tap follows an operation while it goes well. As in session.h."""

    UNOBSERVED = 0
    ON_HOST = 1
    ON_DEVICE = 2


class Completion:
    """One backend's ways. No method may block, communicate or touch a device.

    As it stands, it serves a backend whose ends cannot be seen. Starts are still compared across ranks.
    """

    counts_tags = False  # sends and receives pair up by tag
    counts_only_collectives = False  # of the backend's own sequence number
    runs_on_device = False  # a call only enqueues, and can be coalesced or captured into a graph
    batches_collectives = False  # and not only messages, while calls are being coalesced
    has_status = False  # some ends show only in Flight Recorder's status
    is_lazy = False  # the group's communicator is made at its first use

    def shares_communicator(self, batched: bool) -> bool:
        """Whether a message uses the communicator of the whole group, and not one of its pair."""
        return False

    def note_captured_message(self) -> None:
        """A send or a receive is being captured into a graph."""

    def has_failed(self) -> bool:
        return False

    def follow(self, operation: Operation, work: Any) -> Ending | None:
        """On the calling thread, with the backend's Work or None. Returns the ending if it is known."""
        return UNOBSERVED

    def native_follow_mode(self, message: bool) -> FollowMode | None:
        """None leaves every such call to Python."""
        return FollowMode.UNOBSERVED

    def refresh(self) -> None:
        """On the polling thread, before `poll` is called for each operation, oldest first."""

    def poll(self, operation: Operation) -> Ending | int:
        """Returns the ending, or the flags of a PENDING event."""
        return UNOBSERVED

    def after_wait(self, operation: Operation, error: BaseException | None) -> Ending | None:
        """`Work.wait` has returned or raised."""
        return None


def _count_unshared_references() -> int:
    """Measured, because Python versions differ in what a call itself adds."""
    operation = Operation(Lane(0), 0, Completion())
    operation.work = object()
    return sys.getrefcount(operation.work)


_UNSHARED_REFERENCES = _count_unshared_references()
