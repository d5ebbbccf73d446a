"""With the native tap, all events and definitions go through its lock, whichever side writes them."""

from __future__ import annotations

from collections.abc import Hashable
from types import CodeType, FrameType
from typing import Any

from rankwatch.hooks.ring.recorder import COUNT_IS_OFF, Lane, Recorder
from rankwatch.hooks.taps.calls import SIZE_FIELDS
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Log, Ring

MAX_PINNED_CODES = 16_384


class NativeRecorder(Recorder):
    def __init__(self, ring: Ring, session: Any) -> None:
        super().__init__(ring)
        self._session = session
        self._pinned: dict[int, CodeType] = {}
        self._fields: dict[int, dict[str, Any]] = {}  # by signature

    def define_signature(self, key: Hashable, fields: dict[str, Any]) -> int:
        signature = super().define_signature(key, fields)
        self._fields[signature] = fields
        return signature

    def opening(self, signature: int) -> bytes:
        """Its line without the sizes, the id and the closing brackets. Nothing if it has no sizes."""
        fields = self._fields.get(signature, {})
        if fields.keys().isdisjoint(SIZE_FIELDS):
            return b""
        rest = {name: value for name, value in fields.items() if name not in SIZE_FIELDS}
        return Log.encode("signature", rest).removesuffix(b"}]\n")

    def start(self, lane: Lane, signature: int, flags: int = 0) -> int:
        sequence: int = self._session.start(lane.id, signature, flags)
        return sequence

    def start_replay(self, lane: Lane, part: int, count: int) -> int:
        last: int = self._session.start_replay(lane.id, part, count)
        return last

    def end_replay(self, kind: int, lane: Lane, last: int, count: int) -> None:
        self._session.end_replay(kind, lane.id, last, count)

    def timed(self, lane: int, sequence: int, nanoseconds: int, weight: int, flags: int) -> None:
        with self._lock:
            if lane in self._lanes:
                self._session.note(layout.TIMED, lane, sequence, nanoseconds, flags, weight)

    def issued(self, lane: Lane) -> None:
        self._session.issued(lane.id)

    def note(self, kind: int, lane: Lane, sequence: int, detail: int, flags: int) -> None:
        self._session.note(kind, lane.id, sequence, detail, flags, 0)

    def end(
        self,
        kind: int,
        lane: Lane,
        sequence: int,
        backend_sequence: int = 0,
        failure: int = 0,
        flags: int = 0,
    ) -> None:
        self._session.end(kind, lane.id, sequence, backend_sequence, failure, flags)

    def refuse(self, lane: Lane, sequence: int) -> None:
        if not self._session.refuse(lane.id, sequence) and not self.ring.words[layout.RETIRED]:
            raise RuntimeError(COUNT_IS_OFF)

    def forget_signatures(self) -> None:
        super().forget_signatures()
        self._fields.clear()
        self._session.forget_signatures()

    def forget_groups(self, groups: set[int]) -> None:
        super().forget_groups(groups)
        self._session.forget()  # a graph may name their lanes

    def pin_stack(self, frame: FrameType | None) -> None:
        """The kernel knows a call by addresses in the stack's code, which no other code may then get."""
        if len(self._pinned) >= MAX_PINNED_CODES:
            self._session.forget()
            self._pinned.clear()
        while frame is not None:
            self._pinned[id(frame.f_code)] = frame.f_code
            frame = frame.f_back

    def _next_id(self) -> int:
        number: int = self._session.next_definition_id()
        return number

    def _append_definition(self, line: bytes) -> None:
        self._session.append_definition(line)
