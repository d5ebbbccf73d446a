"""What is fixed about a call: its arguments, and where it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

# A rank's flows of control: its main and autograd threads, and all its other threads.
MAIN, BACKGROUND = 0, 1
_NEEDING_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "monitored_barrier")


class CallPath(NamedTuple):
    """Frames, innermost first, each as "train.py:188 in train_step"."""

    own: tuple[str, ...] = ()
    installed: tuple[str, ...] = ()  # between the call and the user's innermost frame


class PathUse(NamedTuple):
    calls: int
    first: int  # these two are sequence numbers
    last: int


@dataclass(slots=True)
class CallHistory:
    """Where one rank's operations on one channel came from, in `range(first, before)`."""

    first: int
    before: int
    uses: dict[CallPath, PathUse] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Signature:
    op: str
    dtype: str = ""
    element_size: int = 0
    elements: int = 0
    parts: tuple[int, ...] = ()
    root: int | None = None
    reduce_op: str = ""
    send_splits: tuple[int, ...] = ()
    receive_splits: tuple[int, ...] = ()
    members: tuple[int, ...] = ()
    device: str = ""
    thread: str = ""
    flow: int = MAIN
    call_site: str = ""
    caller: str = ""
    path: CallPath = field(default=CallPath())
    checkpoint_phase: str = ""
    needs_all_ranks: bool = False  # a new group that is split from the default one
    captured: bool = False  # a replay of a CUDA graph issues it
    # What must be equal on all members of a collective.
    agreement: tuple[object, ...] = field(init=False)
    bytes: int = field(init=False)
    # No member can finish it before all have done their part.
    needs_everyone: bool = field(init=False)
    # Equal for calls that agree. None where equal calls may still not fit.
    likeness: int | None = field(init=False)

    def __post_init__(self) -> None:
        # Ranks may send different totals in an all-to-all, whose splits are checked pair by pair.
        elements = None if self.op == "all_to_all" else self.elements
        # A group of one involves nobody else, so each rank may make its own.
        members = self.members if len(self.members) > 1 else ()
        self.agreement = self.op, self.dtype, elements, self.parts, self.root, members, self.reduce_op
        self.bytes = self.elements * self.element_size
        self.needs_everyone = self.op in _NEEDING_EVERYONE or (
            self.op == "all_to_all" and 0 not in self.send_splits and 0 not in self.receive_splits
        )
        alike = self.op != "all_to_all" or len({*self.send_splits, *self.receive_splits}) == 1
        self.likeness = hash((self.agreement, self.send_splits[:1])) if alike else None
        if self.call_site and not self.path.own:  # dumps give no more
            self.path = CallPath(tuple(filter(None, (self.call_site, self.caller))))

    @property
    def is_rooted(self) -> bool:
        return self.op in ("broadcast", "reduce", "gather", "scatter")

    @property
    def hands_out(self) -> bool:
        """It is how one rank gives the others their work."""
        return self.op in ("broadcast", "scatter", "recv")
