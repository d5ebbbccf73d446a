"""Times a sample of collectives on the GPU, with CUDA events. Off unless RANKWATCH_DEVICE_TIMING is set.

Events are recorded and read only on the thread that issues the operation, never during a graph capture, and
nothing here waits for the GPU.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from rankwatch.hooks.completion import Operation
from rankwatch.hooks.recorder import Recorder
from rankwatch.proto import ring as layout
from rankwatch.proto.sampling import is_sampled

MAX_UNREAD = 256


@dataclass
class Stopwatch:
    device: torch.device
    start: Any
    end: Any = None
    holds_up_the_stream: bool = False


class DeviceTiming:
    def __init__(self, recorder: Recorder, period: int) -> None:
        self._recorder = recorder
        self._period = period
        self._this_thread = threading.local()
        self._side_streams: dict[int, Any] = {}

    def read_finished(self) -> None:
        unread = self._unread()
        if unread and torch.cuda.is_current_stream_capturing():
            return
        while unread and unread[0].stopwatch.end.query():
            operation = unread.popleft()
            watch = operation.stopwatch
            nanoseconds = max(int(watch.start.elapsed_time(watch.end) * 1e6), 0)
            flags = layout.WAITED if watch.holds_up_the_stream else 0
            self._recorder.note(layout.TIMED, operation.lane, operation.sequence, nanoseconds, flags)

    def wants(self, sequence: int) -> bool:
        """By sequence number alone, so that all ranks time the same operations."""
        return is_sampled(sequence, self._period) and not torch.cuda.is_current_stream_capturing()

    def start(self, operation: Operation, device: torch.device) -> None:
        operation.stopwatch = Stopwatch(device, _recorded_on(torch.cuda.current_stream(device)))

    def stop(self, operation: Operation, work: Any) -> None:
        watch = operation.stopwatch
        if work is None:  # it ran on the current stream
            watch.end, watch.holds_up_the_stream = _recorded_on(torch.cuda.current_stream(watch.device)), True
        else:
            if operation.lane.id not in self._side_streams:
                self._side_streams[operation.lane.id] = torch.cuda.Stream(watch.device)
            side = self._side_streams[operation.lane.id]
            # NCCL's future is ready at once, and waiting on it only orders the current stream after it.
            future = work.get_future()
            if not future.done():
                return
            with torch.cuda.stream(side):
                future.wait()
            watch.end = _recorded_on(side)
        self._unread().append(operation)

    def _unread(self) -> deque[Operation]:
        unread: deque[Operation] = vars(self._this_thread).setdefault("unread", deque(maxlen=MAX_UNREAD))
        return unread


def _recorded_on(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
