"""Turns what is in the ring into the batches of one stream."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from rankwatch.client.relay.trainer import Trainer
from rankwatch.proto import ring as layout
from rankwatch.proto.failures import classify_exception, read_abort_message
from rankwatch.proto.limits import MAX_EVENTS_PER_BATCH, MAX_NAME_CHARS, MAX_TEXT_CHARS
from rankwatch.proto.ring import Entry, Ring, unpack_ranks
from rankwatch.proto.text import printable
from rankwatch.proto.v1.ingest_pb2 import Batch, Events, Membership, ProcessEnd, ProcessUsage

_USAGE_EVERY_NS = 450_000_000
_FLOWING_EVENTS = 20
_FIELD_OF = {
    "group": "groups",
    "lane": "lanes",
    "device": "devices",
    "checkpoint": "checkpoints",
    "signature": "signatures",
    "failure": "failures",
    "closed_group": "closed_groups",
    "leaving": "leavings",
}


class BatchReader:
    """Begins with the oldest thing that the ring still holds, so a new stream needs no earlier one."""

    def __init__(self, ring: Ring, trainer: Trainer) -> None:
        self._ring = ring
        self._trainer = trainer
        self._number = self._events = self._definitions = self._facts = self._lanes = self._usage_ns = 0
        self._seen = self._stop_signal_ns = 0
        self._dropped = False
        self._counters: list[tuple[int, int]] = []
        self._held: list[Entry] = []

    def is_flowing(self) -> bool:
        """Since the last look the rank has written many events and no other news, and they fit a batch."""
        seen, self._seen = self._seen, self._ring.words[layout.EVENTS_HEAD]
        trainer = self._trainer
        news = trainer.end or trainer.stop_signal_ns != self._stop_signal_ns or self._held
        return (
            self._seen - seen >= _FLOWING_EVENTS
            and self._seen - self._events < MAX_EVENTS_PER_BATCH // 2
            and self._ring.definitions.head - self._definitions < layout.DEFINITIONS_BYTES // 8
            and self._ring.facts.head == self._facts
            and not news
        )

    def next_batch(self) -> Batch:
        # Read in this order, each thing is preceded by all that it depends on.
        now = time.monotonic_ns()
        self._trainer.look()
        if end := self._trainer.end:
            now = time.monotonic_ns()
        polled, head = self._ring.words[layout.POLLED_NS], self._ring.words[layout.EVENTS_HEAD]
        events = self._ring.read_events(self._events, MAX_EVENTS_PER_BATCH)
        definitions, self._definitions = self._ring.definitions.read(self._definitions)
        facts, self._facts = self._ring.facts.read(self._facts)
        self._events = events.next_position
        self._dropped = self._dropped or events.dropped > 0
        self._number += 1
        self._stop_signal_ns = self._trainer.stop_signal_ns
        caught_up = self._events >= head

        batch = Batch(
            number=self._number,
            complete_until_ns=now if caught_up else 0,
            polled_ns=polled,
            dropped_events=events.dropped,
            events=Events(**events.columns()),  # type: ignore[arg-type]
            stop_signal_ns=self._stop_signal_ns,
        )
        entries, self._held = [*self._held, *facts, *definitions], []
        for kind, fields in entries:
            # A rank that has left must not be judged before its last operations have arrived.
            if fields.get("time_ns", 0) > batch.complete_until_ns:
                self._held.append((kind, fields))
            else:
                self._add(batch, kind, fields)
        if self._dropped and caught_up:
            self._add_counters(batch)
        if now - self._usage_ns >= _USAGE_EVERY_NS and not end and (usage := self._trainer.usage()):
            self._usage_ns = now
            batch.usage.CopyFrom(
                ProcessUsage(cpu_seconds=usage[0], resident_bytes=usage[1], stopped=usage[2])
            )
        if end and caught_up:
            batch.end.CopyFrom(ProcessEnd(**dataclasses.asdict(end)))
            self._add_abort_message(batch.end)
        return batch

    def _add_abort_message(self, end: ProcessEnd) -> None:
        type_name, text = read_abort_message(self._ring.abort_message.read())
        if type_name and not end.still_running:
            end.exception.type = printable(type_name, MAX_NAME_CHARS)
            end.exception.text = printable(text, MAX_TEXT_CHARS)
            end.code = int(classify_exception(type_name, text))  # type: ignore[assignment]

    def _add(self, batch: Batch, kind: str, fields: dict[str, Any]) -> None:
        if "members" in fields:
            fields["members"] = unpack_ranks(fields["members"])
        if kind == "blind_spot":
            batch.blind_spots.append(fields["reason"])
        elif kind == "membership":
            batch.membership.CopyFrom(Membership(**fields))
        elif kind in _FIELD_OF:
            getattr(batch, _FIELD_OF[kind]).add(**fields)
        self._lanes += kind == "lane"

    def _add_counters(self, batch: Batch) -> None:
        counters = [self._ring.counters(lane) for lane in range(self._lanes)]
        if counters != self._counters or batch.dropped_events or batch.events.kinds:
            self._counters = counters
            for lane, (started, pending) in enumerate(counters):
                batch.counters.add(lane=lane, started=started, pending=pending)
