"""Turns what is in a ring into batches: in its relay, and in the sidecar once the relay is gone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rankwatch.common.failures import classify_exception, read_abort_message
from rankwatch.common.limits import MAX_EVENTS_PER_BATCH, MAX_NAME_CHARS, MAX_TEXT_CHARS, MAX_WORLD_SIZE
from rankwatch.common.text import printable
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Entry, Ring, unpack_ranks
from rankwatch.proto.v1.ingest_pb2 import Batch, Events, Membership, ProcessEnd, RingPosition


class Restarted(Exception):
    """The trainer has written its facts anew, so the stream must begin again."""


def first_position(ring: Ring) -> RingPosition:
    words = ring.words
    return RingPosition(
        restarts=words[layout.RESTARTS], facts=words[layout.FIRST_FACT], events=words[layout.FIRST_EVENT]
    )


class RingReader:
    def __init__(self, ring: Ring, position: RingPosition, known_lanes: Iterable[int] = ()) -> None:
        self.position = position
        self._lanes = list(known_lanes)
        self._unsure_lanes: list[int] = []  # they had operations pending when the stream began
        self.held: list[Entry] = []
        self._ring = ring
        self._dropped = False
        self._counters: list[tuple[int, int]] = []

    def read(self, now_ns: int) -> Batch:
        """Its `complete_until_ns` is 0 unless it holds all that was written before `now_ns`."""
        # Read in this order, each thing is preceded by all that it depends on.
        ring, position = self._ring, self.position
        polled, head = ring.words[layout.POLLED_NS], ring.words[layout.EVENTS_HEAD]
        steps = ring.words[layout.OPTIMIZER_STEPS]
        events = ring.read_events(position.events, MAX_EVENTS_PER_BATCH)
        definitions, position.definitions = ring.definitions.read(position.definitions)
        facts, position.facts = ring.facts.read(position.facts)
        if position.restarts != ring.words[layout.RESTARTS] or position.restarts % 2:
            raise Restarted
        position.events = events.next_position
        self._dropped = self._dropped or events.dropped > 0
        caught_up = position.events >= head

        batch = Batch(
            complete_until_ns=now_ns if caught_up else 0,
            polled_ns=polled,
            optimizer_steps=steps,
            dropped_events=events.dropped,
            events=Events(**events.columns()),
        )
        entries, self.held = [*self.held, *facts, *definitions], []
        for kind, fields in entries:
            # A rank that has left must not be judged before its last operations have arrived.
            if fields.get("time_ns", 0) > batch.complete_until_ns:
                self.held.append((kind, fields))
            else:
                self._add(batch, kind, fields)
        if caught_up:
            self._add_counters(batch, self._lanes if self._dropped else self._unsure_lanes)
        batch.position.CopyFrom(position)
        return batch

    def add_abort_message(self, end: ProcessEnd) -> None:
        type_name, text = read_abort_message(self._ring.abort_message.read())
        if type_name and not end.still_running:
            end.exception.type = printable(type_name, MAX_NAME_CHARS)
            end.exception.text = printable(text, MAX_TEXT_CHARS)
            end.code = classify_exception(type_name, text)

    def _add(self, batch: Batch, kind: str, fields: dict[str, Any]) -> None:
        if "members" in fields:
            if sum(abs(count) for *_, count in fields["members"]) > MAX_WORLD_SIZE:
                raise ValueError(f"a group has more than {MAX_WORLD_SIZE:,} members")
            fields["members"] = unpack_ranks(fields["members"])
        if kind == "lane":
            self._lanes.append(fields["id"])
            self._unsure_lanes += [fields["id"]] if fields.pop("has_pending", False) else []
        # An entry goes to the batch's field of its own name.
        if kind == "membership":
            batch.membership.CopyFrom(Membership(**fields))
        elif "reason" in fields:
            getattr(batch, f"{kind}s").append(fields["reason"])
        elif kind != "hello":
            getattr(batch, f"{kind}s").add(**fields)

    def _add_counters(self, batch: Batch, lanes: list[int]) -> None:
        counters = list(map(self._ring.counters, lanes))
        if counters != self._counters or batch.dropped_events or batch.events.kinds:
            self._counters = counters
            for lane, (started, pending) in zip(lanes, counters, strict=True):
                batch.counters.add(lane=lane, started=started, pending=pending)
