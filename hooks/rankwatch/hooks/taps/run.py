"""One initialisation of torch.distributed in this process, with its ring, relay and polling thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple, Protocol

import torch

from rankwatch.hooks.backends.communicators import Creation, Creations
from rankwatch.hooks.backends.completion import MAX_IN_FLIGHT, Ending, Operation
from rankwatch.hooks.backends.device import describe_gpu
from rankwatch.hooks.backends.device_timing import DeviceTiming
from rankwatch.hooks.backends.groups import Backend, Group, Groups
from rankwatch.hooks.backends.in_flight import InFlight
from rankwatch.hooks.backends.nccl_dump import STATUS_DUMP
from rankwatch.hooks.compat import torch_internals
from rankwatch.hooks.process.exceptions import leaving_fields, raised_by_signal_handler
from rankwatch.hooks.process.origins import Origin, current_origin, origin_fields
from rankwatch.hooks.process.warn import optional_feature
from rankwatch.hooks.ring.poller import Poller, StopEvent
from rankwatch.hooks.ring.recorder import Lane, Recorder
from rankwatch.hooks.taps.calls import CallReader
from rankwatch.proto import ring as layout
from rankwatch.proto.failures import FailureCode, classify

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
    first_use: FirstUse | None


class TrainerRun:
    creations: Creations  # once it is announced

    def __init__(
        self,
        recorder: Recorder,
        in_flight: InFlight,
        sees_device_calls: bool,
        timing_period: int,
        on_error: OnError,
        stop_event: StopEvent,
    ) -> None:
        self.rendezvous, self.rank, self.initialised = "", 0, False
        self.recorder = recorder
        self.in_flight = in_flight
        self.groups = Groups(recorder, sees_device_calls)
        self._ring = recorder.ring
        self._capturing_threads: set[int] = set()
        self._batching: set[Backend] = set()
        self._devices: set[Any] = set()
        self._timing = DeviceTiming(recorder, timing_period) if timing_period else None
        self.spans_hosts = False
        self.discovery: LeadSearch | None = None
        self._left: set[str] = set()
        self._poller = Poller(self._ring, in_flight.poll, self._look_for_the_lead, on_error, stop_event)

    def announce(self, hello: dict[str, Any], groups_made: int) -> None:
        """Say who this rank is, which the relay must find first in the ring."""
        self.rendezvous, self.rank = hello["rendezvous"], hello["placement"]["rank"]
        self.initialised = groups_made > 0
        self.spans_hosts = len(hello["local_ranks"]) < hello["world_size"] > 1
        self.recorder.fact("hello", hello)
        self.creations = Creations(self.recorder, groups_made)

    def start(self, reader: CallReader, args: Sequence[Any]) -> Started | None:
        """Record the start of a call. None if it is no communication that can be watched."""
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
        if on_device and self._capturing_threads and self._is_captured(origin):
            self._note_captured(backend, message)
            return None
        lane = self._peer_lane(reader, args, group, backend) if message else backend.collectives
        if lane is None:
            return None
        device = self._device_of(reader, device) if on_device else device
        shape = reader.shape(args, tensor, group.members)
        key = reader, shape, device, origin
        signature = self.recorder.signature_ids.get(key) or self.recorder.define_signature(
            key, {**reader.fields(shape), "device": str(device), **origin_fields(origin)}
        )
        if not on_device:
            operation = Operation(lane, self.recorder.start(lane, signature), backend.completion, message)
            return Started(operation, backend, signature, reader, None)
        first_use = self._begin_first_use(group, backend, (lane, device, backend.batch is None), message)
        timing = None if self._capturing_threads else self._timing
        if timing:
            timing.read_finished()
        synchronous = timing is not None and reader.is_synchronous(args)
        timed = (
            timing
            and not message
            and backend.batch is None
            and device.index is not None
            and timing.wants(self.recorder.next_sequence(lane), synchronous, backend.completion)
        )
        sequence = self.recorder.start(lane, signature, layout.BEING_TIMED if timed else 0)
        operation = Operation(lane, sequence, backend.completion, message)
        operation.coalesced = backend.completion.has_status and reader.is_uneven(args)
        if timing and timed:
            timing.start(operation, device, synchronous)
        return Started(operation, backend, signature, reader, first_use)

    def _note_captured(self, backend: Backend, message: bool) -> None:
        self.recorder.blind_spot("it replays CUDA graphs, whose operations and ends are unobserved")
        if message:
            backend.completion.note_captured_message()

    def _device_of(self, reader: CallReader, device: torch.device) -> torch.device:
        if reader.op == "BARRIER":  # NCCL picks its GPU, whichever its dummy tensor is on
            return torch.device(device.type)
        if device not in self._devices:
            self._describe_device(device)
        return device

    def _is_captured(self, origin: Origin) -> bool:
        """A capture takes in what autograd's threads issue, but not what other threads do."""
        return not origin[1] or threading.get_ident() in self._capturing_threads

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
            if operation.stopwatch and self._timing:
                self._timing.stop(operation, work)
            self.in_flight.add((operation,), work)

    def begin_batch(self, native_group: Any, device: Any) -> None:
        group = self.groups.find(native_group)
        backend = group and group.backends.get(torch.device(device).type)
        if backend and backend.completion.runs_on_device and backend.batch is None:
            backend.batch = []
            self._batching.add(backend)

    def launch_batch(self, native_group: Any) -> None:
        group = self.groups.find(native_group)
        for backend in group.backends.values() if group else ():
            if backend.batch:
                self.in_flight.launching[backend] = backend.batch

    def end_batch(self, native_group: Any, work: Any, error: BaseException | None) -> None:
        group = self.groups.find(native_group)
        for backend in group.backends.values() if group else ():
            operations, backend.batch = backend.batch, None
            self._batching.discard(backend)
            self.in_flight.launching.pop(backend, None)
            if operations and error is None:
                self.in_flight.add(operations, work)
            elif operations:
                for each in operations:
                    self.recorder.fail(each.lane, each.sequence, 0, classify(str(error)), str(error))

    def set_capturing(self, capturing: bool) -> None:
        """This thread has begun or ended the capture of a graph."""
        (self._capturing_threads.add if capturing else self._capturing_threads.discard)(threading.get_ident())

    def abort(self, native: Any) -> None:
        ending = Ending(layout.FAILED, "this rank aborted the group", FailureCode.ABORTED)
        lanes = {lane for backend in self.groups.backends_of(native) for lane in backend.lane_ids()}
        self.in_flight.release(lanes, ending)

    def _describe_device(self, device: torch.device) -> None:
        self._devices.add(device)
        with optional_feature("the identity of GPUs"):
            if fields := describe_gpu(device):
                self.recorder.fact("device", fields, routine=True)

    def raised(self, started: Started, error: BaseException) -> None:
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

    def _look_for_the_lead(self) -> None:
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
        self.in_flight.release()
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
