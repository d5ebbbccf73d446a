"""Follows a rank's GPUs by events of the hooks' own, which a thread of its own reads.

Only that thread asks CUDA anything, without the GIL, so a driver that hangs holds up nothing else.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from rankwatch.hooks.backends.completion import Arrival, Operation
from rankwatch.hooks.backends.cuda_runtime import CudaError, runtime
from rankwatch.hooks.backends.device_timing import AsynchronousEnds, Sampling
from rankwatch.hooks.backends.graphs import Graphs
from rankwatch.hooks.backends.in_flight import InFlight
from rankwatch.hooks.backends.marker_table import STOPPED, key_of, place_of
from rankwatch.hooks.backends.markers import Markers
from rankwatch.hooks.backends.replays import LINGER_SECONDS
from rankwatch.hooks.process.prctl import name_this_thread
from rankwatch.hooks.process.warn import optional_feature
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.proto import ring as layout

THREAD_NAME = "rankwatch-gpu"

_LOOK_SECONDS = 0.1

_all_markers: dict[tuple[int, bool], Markers] = {}


class DeviceObserver:
    def __init__(
        self,
        recorder: Recorder,
        in_flight: InFlight,
        graphs: Graphs,
        timing_period: int,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.sampling = Sampling(recorder.ring, timing_period)
        self.asynchronous = AsynchronousEnds()
        self._recorder = recorder
        self._in_flight = in_flight
        self._graphs = graphs
        self._on_error = on_error
        self._markers: dict[tuple[int, bool], Markers | None] = {}
        self._oldest: dict[Lane, tuple[Operation, float]] = {}  # and since when
        self._stopping = threading.Event()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def markers(self, device: int, of_native_tap: bool = False) -> Markers | None:
        """None where CUDA cannot be called."""
        key = device, of_native_tap
        if key not in self._markers:
            with self._lock, optional_feature("what the GPU has reached, and how long it takes"):
                if key not in self._markers:
                    self._markers[key] = None
                    markers = _all_markers[key] = _all_markers.get(key) or Markers(device)
                    markers.clear()
                    self._markers[key] = markers
                    self._start()
        return self._markers[key]

    def stop(self) -> None:
        """A daemon thread that is inside CUDA when the process ends can abort it."""
        self._stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1.0)
        self.asynchronous.let_go_of_all()

    def _start(self) -> None:
        if self._thread is None and not self._stopping.is_set():
            self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            name_this_thread(THREAD_NAME)
            while not self._stopping.wait(_LOOK_SECONDS):
                self.sampling.adjust(monotonic())
                if not self._graphs.capturing:
                    self._look()
        except CudaError:
            for markers in filter(None, list(self._markers.values())):
                markers.table.is_broken = True
            self.asynchronous.let_go_of_all()
        except Exception as error:
            self._on_error(error)

    def _look(self) -> None:
        in_use = list(filter(None, list(self._markers.values())))
        for markers in in_use:
            runtime().observe(markers.device)
            self._in_flight.replays.observe(markers.device)
            for key, nanoseconds, weight, state in markers.take_durations():
                self.asynchronous.let_go(key)
                self._recorder.timed(*place_of(key), nanoseconds, weight, layout.WAITED * (state == STOPPED))
        if queues := self._lingering():
            places = {key: (markers, at) for markers in in_use for key, at in markers.places().items()}
            for queue in queues:
                _find_arrivals(queue, places)

    def _lingering(self) -> list[list[Operation]]:
        """The operations of each lane on which none has ended for a while, in order."""
        queues, now = defaultdict(list), monotonic()
        for operation in self._in_flight.on_devices():
            queues[operation.lane].append(operation)
        before, self._oldest = self._oldest, {}
        for lane, (first, *_) in queues.items():
            known, since = before.get(lane, (first, first.issued_at))
            self._oldest[lane] = first, since if known is first else now
        return [queues[lane] for lane, (_, since) in self._oldest.items() if now - since >= LINGER_SECONDS]


def _find_arrivals(queue: list[Operation], places: dict[int, tuple[Markers, int]]) -> None:
    """A lane runs in order, so whatever follows an operation that is not reached is not either."""
    reached: bool | None = None
    now = monotonic()
    for operation in queue:
        if operation.arrival and operation.arrival.reached:
            continue
        first = operation.batch or operation
        key = key_of(first.lane.id, first.sequence)
        if reached is not False:
            reached = places[key][0].is_reached(key, places[key][1]) if key in places else None
        operation.arrival = None if reached is None else Arrival(reached, now)
