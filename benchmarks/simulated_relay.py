"""The relays of a job with tensor and data groups, speaking real gRPC without trainers behind them."""

from __future__ import annotations

import os
import queue
import time
from collections.abc import Iterator
from pathlib import Path

from rankwatch.client.queries import open_channel
from rankwatch.proto import ring as layout
from rankwatch.proto.release import RELEASE
from rankwatch.proto.v1 import ingest_pb2 as ingest

RANKS = 8
TENSOR_PARALLEL = 4
SIGNATURES = 48
STEP = 1_000  # operations

_METHOD = f"/{ingest.DESCRIPTOR.services_by_name['IngestService'].full_name}/Report"
_ODD_SIGNATURE = SIGNATURES + 1
# Of every eight operations, six are on the tensor group, one on the data group and one on all ranks.
_LANES = (1, 1, 1, 2, 1, 1, 1, 0)
_OPS = (ingest.OP_ALL_REDUCE, ingest.OP_ALL_GATHER, ingest.OP_REDUCE_SCATTER)
# NCCL's ends come in a burst, when its watchdog wakes.
_RUN_AHEAD = 100


class Script:
    """One rank's batches. On `nccl` ends come late and coarse; on `gloo` each is timed, and charged for."""

    def __init__(self, rank: int, backend: str) -> None:
        self._rank, self._backend = rank, backend
        self._issued, self._sequences = 0, [0, 0, 0]
        self._pending: list[tuple[int, int]] = []

    def definitions(self) -> ingest.Batch:
        row, column = divmod(self._rank, TENSOR_PARALLEL)
        everyone = range(RANKS)
        groups = {
            "world": everyone,
            f"tp{row}": everyone[row * TENSOR_PARALLEL :][:TENSOR_PARALLEL],
            f"dp{column}": everyone[column::TENSOR_PARALLEL],
        }
        batch = ingest.Batch()
        for number, (name, members) in enumerate(groups.items()):
            batch.groups.add(id=number, name=name, members=members, timeout_seconds=600)
            batch.lanes.add(id=number, kind=ingest.LANE_KIND_COLLECTIVE, group=number, backend=self._backend)
        for number in range(1, _ODD_SIGNATURE + 1):
            batch.signatures.add(id=number, op=_OPS[number % 3], dtype="bfloat16", element_size=2).MergeFrom(
                ingest.Signature(elements=4_096 * number, call_site=f"model.py:{number} in forward")
            )
        return batch

    def operations(self, count: int, from_ns: int, until_ns: int) -> ingest.Batch:
        rows, pace = [], (until_ns - from_ns) // count
        for index in range(count):
            number, at = self._issued + index, from_ns + index * pace
            lane = _LANES[number % len(_LANES)]
            self._sequences[lane] += 1
            sequence = self._sequences[lane]
            rows.append((layout.START, lane, sequence, at, 1 + number % SIGNATURES, number // STEP, 0))
            if self._backend == "gloo":
                lasts = pace // 4 + pace // 32 * ((number + self._rank) % RANKS)
                rows.append((layout.END, lane, sequence, at + lasts, 0, sequence, layout.WAITED))
                continue
            self._pending.append((lane, sequence))
            if len(self._pending) == 2 * _RUN_AHEAD:
                ended, self._pending = sorted(self._pending[:_RUN_AHEAD]), self._pending[_RUN_AHEAD:]
                rows += [(layout.END, *each, at, 0, each[1], layout.COARSE) for each in ended]
        self._issued += count
        batch = _batch_of(rows)
        batch.optimizer_steps = self._issued // STEP
        return batch

    def last_operation(self, culprit: int | None) -> ingest.Batch:
        signature = _ODD_SIGNATURE if self._rank == culprit else 1
        row = layout.START, 0, self._sequences[0] + 1, time.monotonic_ns(), signature, 0, 0
        return _batch_of([row, (layout.END, *row[1:4], 0, 0, layout.COARSE)])


def _batch_of(rows: list[tuple[int, ...]]) -> ingest.Batch:
    names = "kinds", "lanes", "sequences", "times_ns", "references", "details", "flags"
    return ingest.Batch(events=dict(zip(names, zip(*rows, strict=True), strict=True)))


def packed(batch: ingest.Batch) -> bytes:
    return ingest.ReportRequest(batch=batch).SerializeToString()


class Relay:
    def __init__(self, socket: Path, job: str, rank: int) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel = open_channel(socket)
        self._sent = self._acknowledged = 0
        now = time.monotonic_ns()
        hello = ingest.Hello(instance=os.urandom(8).hex(), rendezvous=job, job=job, world_size=RANKS)
        hello.MergeFrom(ingest.Hello(placement={"rank": rank, "host": "here"}, announced_ns=now, sent_ns=now))
        hello.release = RELEASE
        self._outbox.put(ingest.ReportRequest(hello=hello).SerializeToString())
        call = self._channel.stream_stream(_METHOD, response_deserializer=ingest.ReportResponse.FromString)
        self._answers: Iterator[ingest.ReportResponse] = call(iter(self._outbox.get, None))

    def send(self, batch: bytes, ahead: int = 1) -> None:
        """Returns once no more than `ahead` batches are unacknowledged."""
        self._sent += 1
        now = time.monotonic_ns()
        # Messages that follow each other are merged, so a batch can be packed long before it is sent.
        self._outbox.put(
            batch + packed(ingest.Batch(number=self._sent, complete_until_ns=now, polled_ns=now))
        )
        while self._sent - self._acknowledged > ahead:
            self._acknowledged = next(self._answers).acknowledgement.batch or self._acknowledged

    def close(self) -> None:
        now = time.monotonic_ns()
        leaving = {"kind": ingest.LEAVING_KIND_DESTROYED, "time_ns": now}
        self.send(packed(ingest.Batch(leavings=[leaving], end={"time_ns": now})), ahead=0)
        self._outbox.put(None)
        self._channel.close()


def join(socket: Path, job: str, backend: str) -> list[tuple[Relay, Script]]:
    ranks = [(Relay(socket, job, rank), Script(rank, backend)) for rank in range(RANKS)]
    for relay, script in ranks:
        relay.send(packed(script.definitions()), ahead=0)
    return ranks


def finish(ranks: list[tuple[Relay, Script]], culprit: int | None) -> None:
    for relay, script in ranks:
        relay.send(packed(script.last_operation(culprit)), ahead=0)
    for relay, _ in ranks:
        relay.close()
