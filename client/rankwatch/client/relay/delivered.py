"""Counts the events that have reached a sidecar, so that a new stream does not report them as lost."""

from __future__ import annotations

from collections import deque

from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring
from rankwatch.proto.v1.ingest_pb2 import Batch


class DeliveredEvents:
    def __init__(self, ring: Ring) -> None:
        self._words = ring.words
        self._first = self._until = self._words[layout.FIRST_EVENT]  # positions in the ring
        self._lost = 0  # between those two
        self._unacknowledged: deque[tuple[int, int, int]] = (
            deque()
        )  # a batch, and where its events begin and end

    def begin_stream(self) -> int:
        """How many of the ring's first events have been delivered."""
        self._unacknowledged.clear()
        if self._first != self._words[layout.FIRST_EVENT]:  # the trainer has begun anew
            self._first, self._lost = self._words[layout.FIRST_EVENT], 0
        self._until = max(self._until, self._first)
        return self._until - self._first - self._lost

    def note(self, sent: Batch, acknowledged: int) -> None:
        end = sent.position.events
        self._unacknowledged.append((sent.number, end - len(sent.events.kinds), end))
        while self._unacknowledged[0][0] <= acknowledged and len(self._unacknowledged) > 1:
            _, begin, end = self._unacknowledged.popleft()
            self._lost += max(begin - self._until, 0)
            self._until = max(self._until, end)
