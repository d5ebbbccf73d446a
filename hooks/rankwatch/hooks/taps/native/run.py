"""A run whose calls the native tap records, once Python has taught them to it."""

from __future__ import annotations

import sys
import threading
from typing import Any

from rankwatch.hooks.process import origins
from rankwatch.hooks.taps.native.in_flight import NativeInFlight
from rankwatch.hooks.taps.native.recorder import NativeRecorder
from rankwatch.hooks.taps.run import OnError, Started, TrainerRun
from rankwatch.proto.ring import Ring

Fingerprint = tuple[int, int]  # as in fingerprint.h


class NativeTrainerRun(TrainerRun):
    recorder: NativeRecorder
    in_flight: NativeInFlight

    def __init__(
        self, session: Any, ring: Ring, sees_device_calls: bool, timing_period: int, on_error: OnError
    ) -> None:
        self.session = session
        self.calls_taught = 0
        self._timing_period = timing_period
        self._diverting = threading.RLock()
        recorder = NativeRecorder(ring, session)
        super().__init__(
            recorder, NativeInFlight(recorder, session), sees_device_calls, timing_period, on_error, session
        )

    def teach(self, started: Started, fingerprint: Fingerprint, generation: int) -> None:
        operation, backend, signature = started[:3]
        way = backend.completion.native_follow_mode(operation.message)
        # A checkpoint's phase is part of a signature, and the kernel cannot see it.
        if (
            way is None
            or operation.coalesced
            or not signature
            or threading.get_ident() in origins.checkpoint_phases
        ):
            return
        self.recorder.pin_stack(sys._getframe())
        self.in_flight.lanes[operation.lane.id] = operation.lane, backend, operation.message
        counter = backend.native if backend.own_counter else None
        period = self._timing_period if backend.completion.runs_on_device and not operation.message else 0
        known = operation.lane.id, signature, way, counter, period
        # With other sizes the call could be uneven, which only Python can follow.
        resizable = not (started.reader.may_be_uneven and backend.completion.has_status)
        opening = self.recorder.opening(signature) if resizable else b""
        self.session.remember(*fingerprint, generation, *known, opening, backend.members)
        self.calls_taught += 1

    def begin_batch(self, native_group: Any, device: Any) -> None:
        super().begin_batch(native_group, device)
        self._divert()

    def end_batch(self, native_group: Any, work: Any, error: BaseException | None) -> None:
        super().end_batch(native_group, work, error)
        self._divert()

    def set_capturing(self, capturing: bool) -> None:
        super().set_capturing(capturing)
        self._divert()

    def release(self) -> None:
        self.session.stop_listening()
        super().release()

    def retire(self) -> None:
        try:
            super().retire()
        finally:
            self.session.close()

    def _divert(self) -> None:
        with self._diverting:
            self.session.divert(bool(self._capturing_threads or self._batching))
