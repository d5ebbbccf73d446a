"""What CUDA graphs have captured. Each replay issues those operations, with one event for each lane."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from rankwatch.common.limits import MAX_OPERATIONS_PER_GRAPH
from rankwatch.hooks.process import threads
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto import ring as layout

_CAPTURED_UNSEEN = "it replays a CUDA graph that was captured before install()"
_CAPTURED_ELSEWHERE = "it captures a CUDA graph without torch's classes, whose replays are unobserved"
_TOO_LARGE = f"it replays a CUDA graph of more than {MAX_OPERATIONS_PER_GRAPH:,} operations"


@dataclass(eq=False)
class Part:
    """A graph's operations on one lane."""

    calls: list[Call] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    id: int = 0
    defined_in: int = -1  # the recorder's generation


@dataclass(eq=False, frozen=True)
class Call:
    fields: dict[str, Any]  # of its signature, less the origin's
    origin: Any


@dataclass(eq=False)
class Graph:
    parts: dict[Lane, Part] = field(default_factory=dict)
    calls: dict[object, Call] = field(default_factory=dict)
    size: int = 0
    device: int | None = None
    steps: int = 0  # of optimizers


class Graphs:
    def __init__(self, recorder: Recorder) -> None:
        self.capturing: dict[int, Graph] = {}  # by the thread that began it
        self.may_have_missed_some = False
        self._recorder = recorder
        self._graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()

    def begin_capture(self, native: Any) -> None:
        graph = self._graphs[native] = self.capturing[threads.get_ident()] = Graph()
        graph.steps = self._recorder.ring.words[layout.OPTIMIZER_STEPS]

    def end_capture(self) -> None:
        """A step that was captured has not been taken."""
        if graph := self.capturing.pop(threads.get_ident(), None):
            graph.steps = self._recorder.ring.words[layout.OPTIMIZER_STEPS] - graph.steps
            self._recorder.count_optimizer_steps(-graph.steps)

    def add(self, lane: Lane, key: object, call: Call, device: int | None) -> None:
        """Autograd's threads capture into the graph that was begun last."""
        graph = self.capturing.get(threads.get_ident()) or [None, *self.capturing.values()][-1]
        if graph is None:
            self._recorder.blind_spot(_CAPTURED_ELSEWHERE)
            return
        part = graph.parts.setdefault(lane, Part())
        if graph.size < MAX_OPERATIONS_PER_GRAPH:
            part.calls.append(graph.calls.setdefault(key, call))
            part.places.append(graph.size)
        graph.size += 1
        graph.device = graph.device if device is None else device

    def to_replay(self, native: Any) -> Graph | None:
        """None unless it has operations that can be followed."""
        graph = self._graphs.get(native)
        if graph is None:
            if self.may_have_missed_some:
                self._recorder.blind_spot(_CAPTURED_UNSEEN)
            return None
        if graph.size > MAX_OPERATIONS_PER_GRAPH:
            self._recorder.blind_spot(_TOO_LARGE)
            return None
        return graph

    def start_replay(self, graph: Graph) -> list[tuple[Lane, int, int]]:
        """Each lane with the sequence number of its last operation, and how many there are."""
        recorder, started = self._recorder, []
        for lane, part in graph.parts.items():
            if not lane.forgotten:
                if part.defined_in != recorder.generation:
                    self._define(part)
                started.append((lane, recorder.start_replay(lane, part.id, len(part.calls)), len(part.calls)))
        return started

    def _define(self, part: Part) -> None:
        """Again whenever the log of definitions is about to overwrite them."""
        recorder = self._recorder
        part.defined_in = recorder.generation
        signatures = {
            call: recorder.define_signature(call, call.fields | recorder.origin_fields(call.origin))
            for call in dict.fromkeys(part.calls)
        }
        fields = {"signatures": list(map(signatures.get, part.calls)), "places": part.places}
        part.id = recorder.define("graph_part", fields)
