"""Times a sample of collectives on the GPU, with CUDA events. Off unless RANKWATCH_DEVICE_TIMING is set.

Events are recorded and read only on the thread that issues the operation, never during a graph capture, and
nothing here waits for the GPU.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from rankwatch.hooks.backends.completion import Completion, Operation
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.proto import ring as layout
from rankwatch.proto.sampling import is_sampled

MAX_UNREAD = 256

_NON_BLOCKING = 1
# By lane and device, and kept for the next run: torch's allocator may yet record events on them.
_side_streams: dict[tuple[int, int], Any] = {}


@dataclass
class Stopwatch:
    device: torch.device
    start: Any
    holds_up_the_stream: bool
    end: Any = None


class DeviceTiming:
    def __init__(self, recorder: Recorder, period: int) -> None:
        self._recorder = recorder
        self._period = period
        self._this_thread = threading.local()

    def read_finished(self) -> None:
        unread = self._unread()
        if unread and torch.cuda.is_current_stream_capturing():
            return
        while unread and unread[0].stopwatch.end.query():
            operation = unread.popleft()
            watch = operation.stopwatch
            nanoseconds = max(int(watch.start.elapsed_time(watch.end) * 1e6), 0)
            flags = layout.WAITED if watch.holds_up_the_stream else 0
            if not operation.lane.forgotten:
                self._recorder.note(layout.TIMED, operation.lane, operation.sequence, nanoseconds, flags)

    def wants(self, sequence: int, synchronous: bool, completion: Completion) -> bool:
        """By sequence number, so that all ranks time the same operations."""
        # On NCCL2, asking a Work for its future orders the current stream after it and frees its inputs.
        can_see_end = synchronous or completion.has_status
        return (
            can_see_end
            and is_sampled(sequence, self._period)
            and not torch.cuda.is_current_stream_capturing()
        )

    def start(self, operation: Operation, device: torch.device, synchronous: bool) -> None:
        operation.stopwatch = Stopwatch(device, _recorded_on(torch.cuda.current_stream(device)), synchronous)

    def stop(self, operation: Operation, work: Any) -> None:
        watch = operation.stopwatch
        if work is None or (watch.holds_up_the_stream and not operation.completion.has_status):
            watch.end = _recorded_on(torch.cuda.current_stream(watch.device))
        else:
            # NCCL's future is ready at once, and waiting on it only orders the current stream after it.
            future, side = work.get_future(), _side_stream(operation.lane.id, watch.device)
            if side is None or not future.done():
                return
            with torch.cuda.stream(side):
                future.wait()
            watch.end = _recorded_on(side)
        self._unread().append(operation)

    def _unread(self) -> deque[Operation]:
        unread: deque[Operation] = vars(self._this_thread).setdefault("unread", deque(maxlen=MAX_UNREAD))
        return unread


def _side_stream(lane_id: int, device: torch.device) -> Any:
    """Not from torch's pool, whose 32 streams are handed out in turn: a wait there could hold up NCCL's."""
    key = lane_id, device.index
    if key not in _side_streams:
        handle = ctypes.c_void_p()
        create = getattr(
            ctypes.CDLL(None), f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags", None
        )
        with torch.cuda.device(device):
            made = create is not None and create(ctypes.byref(handle), _NON_BLOCKING) == 0
        _side_streams[key] = torch.cuda.ExternalStream(handle.value, device) if made else None
    return _side_streams[key]


def _recorded_on(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
