"""With the native tap, all events go through its lock, whichever side writes them."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import Any

from rankwatch.hooks.recorder import COUNT_IS_OFF, Lane, Recorder
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring

MAX_PINNED_CODES = 16_384


class NativeRecorder(Recorder):
    def __init__(self, ring: Ring, session: Any) -> None:
        super().__init__(ring)
        self._session = session
        self._pinned: dict[int, CodeType] = {}

    def start(self, lane: Lane, signature: int, flags: int = 0) -> int:
        sequence: int = self._session.start(lane.id, signature, flags)
        return sequence

    def issued(self, lane: Lane) -> None:
        self._session.issued(lane.id)

    def note(self, kind: int, lane: Lane, sequence: int, detail: int, flags: int) -> None:
        self._session.note(kind, lane.id, sequence, detail, flags)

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
        self._session.forget()

    def pin_stack(self, frame: FrameType | None) -> None:
        """The kernel knows a call by addresses in the stack's code, which no other code may then get."""
        if len(self._pinned) >= MAX_PINNED_CODES:
            self._session.forget()
            self._pinned.clear()
        while frame is not None:
            self._pinned[id(frame.f_code)] = frame.f_code
            frame = frame.f_back
