"""Keeps a stream to the sidecar going for as long as the trainer lives."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from rankwatch.client.queries import open_channel, unavailable_reason
from rankwatch.client.relay.batches import BatchReader
from rankwatch.client.relay.delivered import DeliveredEvents
from rankwatch.client.relay.hardware.monitor import HardwareMonitor
from rankwatch.client.relay.input_sampler import InputSampler
from rankwatch.client.relay.inspection import Inspector
from rankwatch.client.relay.threads import start_thread
from rankwatch.client.relay.trainer import Trainer
from rankwatch.common.addresses import socket_problem
from rankwatch.common.credentials import own_metadata
from rankwatch.common.handover import hand_over
from rankwatch.common.limits import FLOWING_BATCH_SECONDS, RELAY_LOOK_SECONDS
from rankwatch.proto.release import RELEASE, RELEASE_KEY, UPGRADE_BOTH, mismatch
from rankwatch.proto.ring import Ring
from rankwatch.proto.ring_reader import Restarted
from rankwatch.proto.v1.ingest_pb2 import Hello, ReportRequest, ReportResponse
from rankwatch.proto.v1.ingest_pb2_grpc import IngestServiceStub

# Past this, events wait in the ring, which is the relay's only buffer.
MAX_UNACKNOWLEDGED_BATCHES = 8

_RETRY_SECONDS = 0.5
_RETRY_SECONDS_AFTER_REFUSAL = 10.0
_SILENCE_SECONDS = 5.0
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


class SidecarConnection:
    def __init__(self, ring: Ring, trainer: Trainer, hello: dict[str, Any], socket: Path) -> None:
        self._ring = ring
        self._trainer = trainer
        self._hello = Hello(**hello, release=RELEASE)
        self._socket = socket
        self._inspector = Inspector(ring, trainer, self._hello.placement.rank)
        self._hardware = HardwareMonitor()
        trainer.watch_for_suspensions()
        self._delivered = DeliveredEvents(ring)
        rank = self._hello.placement.rank
        self._input = InputSampler(trainer.pid, ring, rank, self._hello.local_ranks)
        if rank == min(self._hello.local_ranks, default=rank):  # the ports are the same for all of them
            self._hardware.watch_ports()

    def serve(self) -> None:
        """Return once the end is delivered, or a try made after the end has failed."""
        with contextlib.closing(self._input):
            self._serve()

    def _serve(self) -> None:
        while True:
            last_try, pause = self._trainer.end is not None, _RETRY_SECONDS
            if not (problem := socket_problem(self._socket)):
                try:
                    error = self._report()
                except Restarted:
                    continue
                if error is None:
                    return
                problem = unavailable_reason(self._socket)
                if error.code() in _REFUSALS:
                    problem, pause = _explain_refusal(error), _RETRY_SECONDS_AFTER_REFUSAL
            if last_try:
                return
            self._warn_trainer(problem)
            self._trainer.wake.clear()
            if self._trainer.end is None:
                self._trainer.wake.wait(pause)

    def _report(self) -> grpc.RpcError | None:
        """Run one stream. None if it delivered the trainer's end."""
        reader, wake = BatchReader(self._ring, self._trainer, self._hardware), self._trainer.wake
        self._hello.delivered_events = self._delivered.begin_stream()
        with open_channel(self._socket) as channel:
            stream = _Stream(channel, self._hello, self._inspector, self._trainer)
            sent, ended, turn, handed_over = 0, False, 0, False
            try:
                while stream.error is None and not (ended and stream.acknowledged == sent):
                    wake.clear()
                    stream.is_ending = ended or self._trainer.end is not None
                    if stream.welcomed and not handed_over:
                        handed_over = hand_over(self._socket, self._hello.instance, self._trainer.descriptors)
                    if (
                        stream.welcomed
                        and not ended
                        and sent - stream.acknowledged < MAX_UNACKNOWLEDGED_BATCHES
                    ):
                        if not reader.is_flowing() or _turn(time.monotonic()) != turn:
                            batch, turn = reader.next_batch(), _turn(time.monotonic())
                            self._input.add_to(batch)
                            stream.outbox.put(ReportRequest(batch=batch))
                            self._delivered.note(batch, stream.acknowledged)
                            sent, ended = batch.number, batch.HasField("end")
                            if not batch.complete_until_ns:
                                continue
                    elif stream.has_gone_silent():
                        self._warn_trainer(f"the sidecar on {self._socket} does not answer")
                    wake.wait(RELAY_LOOK_SECONDS - time.monotonic() % RELAY_LOOK_SECONDS)
            finally:
                stream.outbox.put(None)
            return stream.error

    def _warn_trainer(self, problem: str) -> None:
        """Of the first problem only, and of the one that does not pass until somebody acts."""
        told = self._ring.notice.read()
        if not told or (UPGRADE_BOTH in problem and UPGRADE_BOTH not in told):
            self._ring.notice.write(f"{problem}. Training goes on, and watching resumes by itself.")


def _explain_refusal(error: grpc.RpcError) -> str:
    """A sidecar of another release may have made nothing of the Hello, so its words are not repeated."""
    metadata: Any = error.trailing_metadata() or ()
    release = dict(metadata).get(RELEASE_KEY, "")
    if error.code() is grpc.StatusCode.INVALID_ARGUMENT and release != RELEASE:
        return mismatch(trainer=RELEASE, sidecar=release)
    return f"the sidecar refuses this rank: {error.details()}"


def _turn(now: float) -> int:
    """By the host's clock, so that its relays all wake the sidecar together."""
    return int(now / FLOWING_BATCH_SECONDS)


class _Stream:
    """One call of Report, and the thread that reads its answers."""

    def __init__(self, channel: grpc.Channel, hello: Hello, inspector: Inspector, trainer: Trainer) -> None:
        self.outbox: queue.SimpleQueue[ReportRequest | None] = queue.SimpleQueue()
        self.welcomed = self.is_ending = False
        self.acknowledged = 0
        self.answered_at = time.monotonic()
        self.error: grpc.RpcError | None = None
        self._hello = hello
        self._inspector = inspector
        self._trainer, self._wake = trainer, trainer.wake
        hello.sent_ns = time.monotonic_ns()
        self.outbox.put(ReportRequest(hello=hello))
        answers = IngestServiceStub(channel).Report(iter(self.outbox.get, None), metadata=own_metadata())
        start_thread("rankwatch-link", lambda: self._receive(answers))

    def has_gone_silent(self) -> bool:
        """Less the time of a suspension, which also stops a sidecar that `rankwatch run` has started."""
        continued_ns = max((until_ns for _, until_ns in self._trainer.suspensions()), default=0)
        return time.monotonic() - max(self.answered_at, continued_ns / 1e9) > _SILENCE_SECONDS

    def _receive(self, answers: Iterable[ReportResponse]) -> None:
        try:
            for answer in answers:
                self._take(answer)
            self.error = _Closed()
        except grpc.RpcError as error:
            self.error = error
        self._wake.set()

    def _take(self, answer: ReportResponse) -> None:
        self.answered_at = time.monotonic()
        if answer.HasField("acknowledgement"):
            self.acknowledged = answer.acknowledgement.batch
        elif answer.HasField("inspect"):
            self._inspector.ask(
                answer.inspect.rank, lambda seen: self.outbox.put(ReportRequest(inspection=seen))
            )
        elif answer.HasField("welcome"):
            self._hello.run = answer.welcome.run
            self.welcomed = True
        if self.is_ending or answer.HasField("welcome"):
            self._wake.set()


class _Closed(grpc.RpcError):
    """The sidecar ended the stream without an error, as it does when it shuts down."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE
