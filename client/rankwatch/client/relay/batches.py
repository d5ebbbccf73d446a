"""The batches of one stream: what is in the ring, and what the relay sees of the process."""

from __future__ import annotations

import dataclasses
import time

from rankwatch.client.relay.hardware.monitor import HardwareMonitor
from rankwatch.client.relay.libraries import MappedLibraries
from rankwatch.client.relay.lulls import LullWriter
from rankwatch.client.relay.suspensions import Suspension
from rankwatch.client.relay.trainer import Trainer
from rankwatch.common.limits import FLOWING_BATCH_SECONDS, MAX_EVENTS_PER_BATCH, RELAY_LOOK_SECONDS
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring
from rankwatch.proto.ring_reader import RingReader, first_position
from rankwatch.proto.v1.ingest_pb2 import Batch, ProcessEnd, ProcessUsage

# Just short of the time between a flowing rank's batches, so that each of them has it.
_USAGE_EVERY_NS = (FLOWING_BATCH_SECONDS - RELAY_LOOK_SECONDS / 2) * 1e9
_FLOWING_EVENTS = 20


class BatchReader:
    """Begins with the oldest thing that the ring still holds, so a new stream needs no earlier one."""

    def __init__(self, ring: Ring, trainer: Trainer, hardware: HardwareMonitor | None = None) -> None:
        self._hardware = hardware or HardwareMonitor()
        self._hardware_version = 0
        self._ring = ring
        self._reader = RingReader(ring, first_position(ring))
        self._trainer = trainer
        self._libraries = MappedLibraries(trainer.pid)
        self._lulls = LullWriter(trainer.lulls)
        self._suspensions: list[Suspension] = []
        self._number = self._usage_ns = self._seen = self._stop_signal_ns = 0

    def is_flowing(self) -> bool:
        """Since the last look the rank has written many events and no other news, and they fit a batch."""
        seen, self._seen = self._seen, self._ring.words[layout.EVENTS_HEAD]
        trainer, position = self._trainer, self._reader.position
        news = trainer.end or trainer.stop_signal_ns != self._stop_signal_ns or self._reader.held
        return (
            self._seen - seen >= _FLOWING_EVENTS
            and self._seen - position.events < MAX_EVENTS_PER_BATCH // 2
            and self._ring.definitions.head - position.definitions < layout.DEFINITIONS_BYTES // 8
            and self._ring.facts.head == position.facts
            and self._hardware.log.version == self._hardware_version
            and not news
        )

    def next_batch(self) -> Batch:
        now = time.monotonic_ns()
        self._trainer.look()
        if end := self._trainer.end:
            self._hardware.finish()
            now = time.monotonic_ns()
        batch = self._reader.read(now)
        self._add_suspensions(batch)  # after the events, any of which may have come after one
        self._add_hardware(batch)
        self._lulls.add_to(batch, now)
        workload = self._ring.words[layout.WORKLOAD]
        batch.serves = workload == layout.SERVING or (
            workload == layout.MAY_SERVE and not batch.optimizer_steps
        )
        self._libraries.add_to(batch, self._ring.words[layout.EVENTS_HEAD], now / 1e9)
        batch.number = self._number = self._number + 1
        batch.stop_signal_ns = self._stop_signal_ns = self._trainer.stop_signal_ns
        if now - self._usage_ns >= _USAGE_EVERY_NS and not end and (usage := self._trainer.usage()):
            self._usage_ns = now
            batch.usage.CopyFrom(ProcessUsage(**usage))
        if end and batch.complete_until_ns:
            batch.end.CopyFrom(ProcessEnd(**dataclasses.asdict(end)))
            self._reader.add_abort_message(batch.end)
        return batch

    def _add_suspensions(self, batch: Batch) -> None:
        if (latest := self._trainer.suspensions()) != self._suspensions:
            self._suspensions = latest
            for since_ns, until_ns in latest:
                batch.suspensions.add(since_ns=since_ns, until_ns=until_ns)

    def _add_hardware(self, batch: Batch) -> None:
        for gpu in batch.devices:
            self._hardware.watch_gpu(gpu.uuid)
        self._hardware.check_deadlines()
        if self._hardware.log.version != self._hardware_version:
            self._hardware_version, events = self._hardware.log.read()
            batch.hardware.CopyFrom(events)
