"""Follows a rank's batches to know when its training thread last got on."""

from __future__ import annotations

from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import ingest_pb2 as ingest

MAX_SIDE_SIGNATURES = 65_536

_STARTS = layout.START, layout.REPLAY_START


class CallClock:
    """The main thread trains, unless it has never moved data, as under Ray. Side threads do not count."""

    def __init__(self, now_ns: int) -> None:
        self.moved_ns = now_ns  # its last start or end of an operation, or its last optimizer step
        self.is_blocked = False  # in an operation
        self.thread = "MainThread"
        self.has_gpu = False
        self._main_has_called = False
        self._steps = 0
        self._side_signatures: set[int] = set()
        self._side_lanes: set[int] = set()  # whose latest call is a side thread's

    def take(self, batch: ingest.Batch, now_ns: int) -> int:
        """Gives the time of its first move in the batch, or 0."""
        self.has_gpu = self.has_gpu or bool(batch.devices)
        for signature in batch.signatures:
            self._take_signature(signature)
        events, moves = batch.events, list[int]()
        own = self._own_events(events)
        for indexes in (own, reversed(own)):
            moving = (at for at in indexes if events.kinds[at] not in (layout.PENDING, layout.TIMED))
            moves += (events.times_ns[at] for at in [next(moving, -1)] if at >= 0)
        if own:
            last = own[-1]
            is_pending = events.kinds[last] == layout.PENDING
            self.is_blocked = is_pending and events.flags[last] & layout.BLOCKING != 0
        if batch.optimizer_steps > self._steps and not moves:
            moves.append(now_ns)
        self._steps = batch.optimizer_steps
        before, self.moved_ns = self.moved_ns, max([self.moved_ns, *moves])
        return max(moves[0], before) if self.moved_ns > before else 0

    def _take_signature(self, signature: ingest.Signature) -> None:
        if signature.background:
            if len(self._side_signatures) < MAX_SIDE_SIGNATURES:
                self._side_signatures.add(signature.id)
            self.thread = self.thread if self._main_has_called else signature.thread
        elif signature.op < ingest.OP_INIT_PROCESS_GROUP:  # from there on, they make groups
            self._main_has_called, self.thread = True, "MainThread"

    def _own_events(self, events: ingest.Events) -> range | list[int]:
        if not (self._side_signatures and self._main_has_called):
            return range(len(events.kinds))
        own = []
        columns = events.kinds[:], events.lanes[:], events.references[:]
        for at, (kind, lane, reference) in enumerate(zip(*columns, strict=True)):
            if kind in _STARTS:
                is_aside = kind == layout.START and reference in self._side_signatures
                (self._side_lanes.add if is_aside else self._side_lanes.discard)(lane)
            if lane not in self._side_lanes:
                own.append(at)
        return own
