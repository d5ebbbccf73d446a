"""One initialisation of torch.distributed in this process, with its ring, relay and polling thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple, Protocol

import torch

from rankwatch.common.failures import FailureCode, classify
from rankwatch.hooks.backends.communicators import Creation, Creations
from rankwatch.hooks.backends.completion import MAX_IN_FLIGHT, Ending, Operation
from rankwatch.hooks.backends.device import describe_gpu
from rankwatch.hooks.backends.device_observer import DeviceObserver
from rankwatch.hooks.backends.graphs import Call, Graph, Graphs
from rankwatch.hooks.backends.groups import Backend, Group, Groups
from rankwatch.hooks.backends.in_flight import InFlight
from rankwatch.hooks.backends.marker_table import key_of
from rankwatch.hooks.backends.markers import Markers, Stream
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.backends.replays import Replay
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.process.exceptions import leaving_fields, raised_by_signal_handler
from rankwatch.hooks.process.origins import current_origin
from rankwatch.hooks.process.warn import optional_feature
from rankwatch.hooks.ring.poller import Poller, StopEvent
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.hooks.taps import device_marks
from rankwatch.hooks.taps.calls import CallReader
from rankwatch.hooks.taps.unseen_libraries import imported_libraries
from rankwatch.hooks.taps.workload import apparent_workload, chosen_workload
from rankwatch.proto import ring as layout

OnError = Callable[[Exception], None]


class LeadSearch(Protocol):
    """The search for the job's lead, which goes on from the polling thread."""

    def look_first(self) -> None: ...

    def look_again(self, has_met_rank_0: Callable[[], bool]) -> None: ...

    def close(self) -> None: ...


class FirstUse(NamedTuple):
    """A call in which the backend may make a communicator."""

    key: object
    creation: Creation | None


class Started(NamedTuple):
    operation: Operation
    backend: Backend
    signature: int
    reader: CallReader
    first_use: FirstUse | None = None
    plan: device_marks.Plan | None = None
    stopwatch: int | None = None
    gpu: int | None = None


class TrainerRun:
    creations: Creations  # once it is announced

    def __init__(
        self,
        recorder: Recorder,
        in_flight: InFlight,
        sees_device_calls: bool,
        timing_period: int | None,
        on_error: OnError,
        stop_event: StopEvent,
    ) -> None:
        """With a `timing_period` of 0 it is chosen as the job runs, and with None CUDA is never called."""
        self.rendezvous, self.rank, self.initialised = "", 0, False
        self.recorder = recorder
        self.in_flight = in_flight
        self.groups = Groups(recorder, sees_device_calls)
        self.groups.on_dropped = self._release_dropped
        self._on_error = on_error
        self._ring = recorder.ring
        self.graphs = Graphs(recorder)
        self._batching: dict[Backend, int] = {}  # with the id of its group, or 0
        self._devices: set[Any] = set()
        self.observer: DeviceObserver | None = None
        if timing_period is not None:
            self.observer = DeviceObserver(recorder, in_flight, self.graphs, timing_period, on_error)
        self.spans_hosts = False
        self.discovery: LeadSearch | None = None
        self._left: set[str] = set()
        self._is_announced = False
        self._workload = chosen_workload()
        self._poller = Poller(self._ring, in_flight.poll, self._look_around, on_error, stop_event)

    def announce(self, hello: dict[str, Any], groups_made: int) -> None:
        """Say who this rank is, which the relay must find first in the ring."""
        self.rendezvous, self.rank = hello["rendezvous"], hello["placement"]["rank"]
        self.initialised, self.groups.rank = groups_made > 0, self.rank
        self.spans_hosts = len(hello["local_ranks"]) < hello["world_size"] > 1
        self.graphs.may_have_missed_some = groups_made > 0
        self.recorder.fact("hello", hello)
        self.creations = Creations(self.recorder, groups_made)
        self._is_announced = True

    def start(self, reader: CallReader, args: Sequence[Any]) -> Started | None:
        """Record the start of a call. None if it is no communication that can be watched."""
        if self.observer:
            self.observer.waits.let_go_of_last()
        tensor = reader.first_tensor(args)
        if tensor is None or tensor.is_meta:
            return None
        group = self.groups.find(torch_internals.unbox_group(args[reader.group_at]))
        device = tensor.device
        backend = group and group.backends.get(device.type)
        if not group or not backend:
            return None
        origin, message = current_origin(), reader.tag_at is not None
        on_device = backend.completion.runs_on_device
        lane = self._peer_lane(reader, args, group, backend) if message else backend.collectives
        if lane is None:
            return None
        device = self._device_of(reader, device) if on_device else device
        shape = reader.shape(args, tensor, group.members)
        key = reader, shape, device, origin
        observer, gpu = self.observer, self._gpu_of(device) if on_device else None
        markers = observer.markers(gpu) if observer and gpu is not None else None
        stream = markers.current_stream() if markers else None
        if on_device and self._is_captured(stream):
            call = Call({**reader.fields(shape), "device": str(device), "captured": True}, origin)
            self.graphs.add(lane, key, call, gpu)
            if message:
                backend.completion.note_captured_message()
            return None
        signature = self.recorder.signature_ids.get(key) or self.recorder.define_signature(
            key, {**reader.fields(shape), "device": str(device), **self.recorder.origin_fields(origin)}
        )
        if not on_device:
            operation = Operation(lane, self.recorder.start(lane, signature), backend.completion, message)
            return Started(operation, backend, signature, reader)
        self._resume_batch(backend)
        first_use = self._begin_first_use(group, backend, (lane, device, backend.batch is None), message)
        plan, weight = None, 0
        # A batch runs as one, so the marker of its first operation serves them all.
        if (
            observer
            and markers
            and not (backend.batch and (message or backend.completion.batches_collectives))
        ):
            plan = device_marks.plan_for(observer, markers, reader, args, backend)
            weight = device_marks.weight_of(plan, lane.id, self.recorder.next_sequence(lane))
        sequence = self.recorder.start(lane, signature, layout.BEING_TIMED if weight else 0)
        operation = Operation(lane, sequence, backend.completion, message)
        operation.coalesced = backend.completion.has_status and reader.is_uneven(args)
        watch = device_marks.mark(plan, stream, operation, weight) if plan else None
        return Started(operation, backend, signature, reader, first_use, plan, watch, gpu)

    def _is_captured(self, stream: Stream | None) -> bool:
        """Any library can begin a capture, so the stream itself is asked wherever CUDA may be called."""
        if stream:
            return stream.is_capturing
        return bool(self.graphs.capturing) and torch.cuda.is_current_stream_capturing()

    def _resume_batch(self, backend: Backend) -> None:
        """Brings `backend.batch` up to date, where another tap may have begun one."""

    def _gpu_of(self, device: torch.device) -> int | None:
        """A barrier names none, and runs on the one that the rank has used."""
        if device.index is None and len(self._devices) == 1:
            (device,) = self._devices
        return device.index if device.type == "cuda" else None

    def _device_of(self, reader: CallReader, device: torch.device) -> torch.device:
        if reader.op == "BARRIER":  # NCCL picks its GPU, whichever its dummy tensor is on
            return torch.device(device.type)
        if device not in self._devices:
            self._describe_device(device)
        return device

    @staticmethod
    def _peer_lane(reader: CallReader, args: Sequence[Any], group: Group, backend: Backend) -> Lane | None:
        peer = 0 if reader.peer_at is None else args[reader.peer_at]
        if reader.tag_at is None or not 0 <= peer < len(group.members):
            return None
        return backend.peer_lane(reader.lane_kind, group.members[peer], args[reader.tag_at])

    def _begin_first_use(self, group: Group, backend: Backend, key: object, message: bool) -> FirstUse | None:
        if key in backend.uses:
            return None
        creation = None
        of_whole_group = not message or backend.completion.shares_communicator(backend.batch is not None)
        if backend.lacks_communicator and of_whole_group:
            creation = self.creations.start_first_use(group, backend, message)
        STATUS_DUMP.suspend()
        return FirstUse(key, creation)

    def _end_first_use(self, backend: Backend, first_use: FirstUse, error: BaseException | None) -> None:
        STATUS_DUMP.resume()
        if error is None:
            backend.uses.add(first_use.key)
        if first_use.creation:
            self.creations.end(first_use.creation, error)

    def issued(self, started: Started, result: Any) -> None:
        operation, backend = started.operation, started.backend
        if started.first_use:
            self._end_first_use(backend, started.first_use, None)
        self.recorder.issued(operation.lane)
        if backend.own_counter:
            operation.backend_sequence = backend.own_counter()
        batched = operation.message or backend.completion.batches_collectives
        if backend.batch is not None and batched and len(backend.batch) < MAX_IN_FLIGHT:
            backend.batch.append(operation)  # its own Work, if it has one, is never enqueued
            operation.batch = backend.batch[0]
        elif result is None:  # monitored_barrier has no Work, and returns when it is over
            self.recorder.end(layout.END, operation.lane, operation.sequence, operation.backend_sequence)
        else:
            boxed = result[-1] if type(result) is tuple else result
            work = torch_internals.unbox_work(boxed)
            if started.plan:
                self._finish_timing(started.plan, started, work)
            self.in_flight.add((operation,), work)

    def _finish_timing(self, plan: device_marks.Plan, started: Started, work: Any) -> None:
        if plan.timing is device_marks.Timing.WHOLE and started.stopwatch is not None:
            plan.markers.stop(started.stopwatch)
        elif plan.timing is device_marks.Timing.AT_WAIT and work is not None:
            key = key_of(started.operation.lane.id, started.operation.sequence)
            self._expect_wait(plan.markers, key, started.stopwatch, work)

    def _expect_wait(self, markers: Markers, key: int, watch: int | None, work: Any) -> None:
        if self.observer:
            self.observer.waits.issued(markers, key, watch, work)

    def begin_batch(self, native_group: Any, device: Any) -> None:
        group = self.groups.find(native_group)
        backend = group and group.backends.get(torch.device(device).type)
        if backend and backend.completion.runs_on_device:
            self._resume_batch(backend)
            if backend.batch is None:
                backend.batch = []
            self._batching[backend] = id(native_group)

    def launch_batch(self, native_group: Any) -> None:
        group = self.groups.find(native_group)
        for backend in group.backends.values() if group else ():
            if backend.batch:
                self.in_flight.launching[backend] = backend.batch

    def end_batch(self, native_group: Any, work: Any, error: BaseException | None) -> None:
        group = self.groups.find(native_group)
        for backend in group.backends.values() if group else ():
            operations, backend.batch = backend.batch, None
            self._batching.pop(backend, None)
            self.in_flight.launching.pop(backend, None)
            if operations and error is None:
                self.in_flight.add(operations, work)
            elif operations:
                for each in operations:
                    self.recorder.fail(each.lane, each.sequence, 0, classify(str(error)), str(error))

    def begin_capture(self, native_graph: Any) -> None:
        self.graphs.begin_capture(native_graph)
        if self.observer:
            self.observer.before_capture()

    def end_capture(self) -> None:
        self.graphs.end_capture()

    def begin_replay(self, native_graph: Any, graph: Graph) -> Replay | None:
        """None for a graph that does not communicate."""
        replay = Replay(self.graphs.start_replay(graph), graph.size) if graph.parts else None
        self.recorder.count_optimizer_steps(graph.steps)
        markers = self.observer.markers(graph.device) if self.observer and graph.device is not None else None
        if replay and markers:
            self.in_flight.replays.before_launch(replay, markers)
        return replay

    def abort(self, native: Any) -> None:
        ending = Ending(layout.FAILED, "this rank aborted the group", FailureCode.ABORTED)
        lanes = {lane for backend in self.groups.backends_of(native) for lane in backend.lane_ids()}
        self.in_flight.release(lanes, ending)

    def _release_dropped(self, lanes: set[int]) -> None:
        """The job has let go of a group that it built itself. This runs wherever that happens to be freed."""
        try:
            self.in_flight.release(lanes)
            self.groups.make_room()
        except Exception as error:
            self._on_error(error)

    def _describe_device(self, device: torch.device) -> None:
        self._devices.add(device)
        with optional_feature("the identity of GPUs"):
            if fields := describe_gpu(device):
                self.recorder.fact("device", fields, routine=True)

    def raised(self, started: Started, error: BaseException) -> None:
        if started.stopwatch is not None and started.plan:
            started.plan.markers.drop(started.stopwatch)
        if started.first_use:
            self._end_first_use(started.backend, started.first_use, error)
        self.record_error(started.operation.lane, started.operation.sequence, error)

    def record_error(self, lane: Lane, sequence: int, error: BaseException) -> None:
        """The call into the backend raised: either it refused the arguments, or communication failed."""
        self.recorder.issued(lane)
        code = classify(str(error))
        if raised_by_signal_handler(error):  # which runs once the backend has taken the call
            self.recorder.end(layout.UNOBSERVED, lane, sequence)
        elif code is FailureCode.OTHER:
            self.recorder.refuse(lane, sequence)
        else:
            self.recorder.fail(lane, sequence, 0, code, str(error))

    def end_creation(self, creation: Creation, error: BaseException | None) -> None:
        """Of `init_process_group` or `new_group`."""
        self.creations.end(creation, error)
        if error is None:
            self.initialised = True
        elif not self.initialised:  # a retry must pair with the others' first try
            self.recorder.give_back(*creation)

    def _look_around(self) -> None:
        self._ring.words[layout.WORKLOAD] = apparent_workload() if self._workload is None else self._workload
        for library in imported_libraries() if self._is_announced else ():
            self.recorder.blind_spot(library.value)
        if self.discovery:
            self.discovery.look_again(self._has_met_rank_0)

    def _has_met_rank_0(self) -> bool:
        counters = map(self._ring.counters, self.groups.lanes_with(0))
        return any(started > pending for started, pending in counters)

    def leave(self, kind: str, error: BaseException | None = None) -> None:
        if kind in self._left:
            return
        self._left.add(kind)
        # An error that made this rank leave must be on record before the leaving is.
        self.in_flight.take_over()
        self.in_flight.poll()
        fields = {"kind": f"LEAVING_KIND_{kind}", "time_ns": monotonic_ns()}
        self.recorder.fact("leaving", {**fields, **leaving_fields(error, self.rank)})

    def release(self) -> None:
        """Hold nothing of torch's any more."""
        self._poller.stop()
        if self.discovery:
            self.discovery.close()
        try:
            self.in_flight.release()
        finally:
            if self.observer:
                self.observer.stop()
        self.groups.forget_all()
        self._batching.clear()

    def retire(self) -> None:
        """Have the relay exit although the process lives on."""
        try:
            if "DESTROYED" not in self._left:
                self.recorder.fact("leaving", {"kind": "LEAVING_KIND_UNWATCHED", "time_ns": monotonic_ns()})
        finally:
            self._ring.words[layout.RETIRED] = 1
        self.release()
