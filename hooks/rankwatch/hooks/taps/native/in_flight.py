"""Polls the operations that the native tap follows, and takes over those that fail or linger."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankwatch.hooks.backends.completion import UNOBSERVED, Ending, Operation
from rankwatch.hooks.backends.groups import Backend
from rankwatch.hooks.backends.in_flight import InFlight
from rankwatch.hooks.backends.nccl import NcclCompletion
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto import ring as layout

_HOST_PATIENCE_SECONDS = 0.025


class NativeInFlight(InFlight):
    def __init__(self, recorder: Recorder, session: Any) -> None:
        super().__init__(recorder)
        self.lanes: dict[int, tuple[Lane, Backend, bool]] = {}  # that the kernel writes; True for messages
        self._session = session

    def find(self, work: Any) -> Sequence[Operation]:
        with self._polling:  # it may be on its way here
            return super().find(work)

    def _poll(self) -> bool:
        self._session.poll_host(_HOST_PATIENCE_SECONDS, self._adopt)
        self._poll_queues(patient=True)
        return super()._poll()

    def take_over(self) -> None:
        with self._polling:
            self._session.poll_host(0, self._adopt)
            self._poll_queues(patient=False)

    def release(self, lanes: set[int] | None = None, ending: Ending = UNOBSERVED) -> None:
        with self._polling:
            self._session.forget()
            self.take_over()
            super().release(lanes, ending)
            # A backend that is still held would keep its connections open.
            for lane in [lane for lane in list(self.lanes) if lanes is None or lane in lanes]:
                del self.lanes[lane]
                self._session.drop_queue(lane)

    def _poll_queues(self, patient: bool) -> None:
        for lane, needs_status in self._session.busy_queues():
            backend = self.lanes[lane][1] if lane in self.lanes else None
            if backend is None or not isinstance(completion := backend.completion, NcclCompletion):
                self._session.poll_queue(lane, 0, 0, self._adopt)
                continue
            completion.refresh()
            STATUS_DUMP.wanted |= needs_status and completion.has_status
            patience = completion.patience if patient else 0
            completion.note_finished(
                self._session.poll_queue(lane, completion.finished, patience, self._adopt)
            )

    def _adopt(
        self,
        lane_id: int,
        sequence: int,
        issued_at: float,
        backend_sequence: int,
        work: Any,
        future: Any,
        waits: tuple[bool, bool, bool],
    ) -> None:
        if lane_id not in self.lanes:  # its group was destroyed during the call
            self._recorder.end(layout.UNOBSERVED, Lane(lane_id), sequence, backend_sequence)
            return
        lane, backend, message = self.lanes[lane_id]
        operation = Operation(lane, sequence, backend.completion, message)
        operation.issued_at, operation.backend_sequence, operation.future = (
            issued_at,
            backend_sequence,
            future,
        )
        operation.waited, operation.waited_at_once, operation.blocked = waits
        self._follow((operation,), work)
