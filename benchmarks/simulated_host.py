"""A host of eight ranks in a job with tensor, data and pipeline groups, as its lead hears it.

A tensor group is one host, and a pipeline stage is a block of hosts. At `fault_at`, one rank stops calling:
its tensor group waits for it, its stage waits in the data groups, and the other stages wait for messages.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass
from typing import Any

import grpc

from rankwatch.daemon.cluster.lead.led_job import MAX_RANKS_WITH_FULL_DETAILS
from rankwatch.proto import ring
from rankwatch.proto.membership import run_of
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

RANKS_PER_HOST = 8
SECRET = "benchmark"
OPERATIONS_PER_SECOND = 100  # on each of a rank's channels

_WORLD, _TENSOR, _DATA = 0, 1, 2  # channel ids; the data groups take eight


@dataclass(frozen=True)
class Plan:
    hosts: int
    stages: int
    culprit: int
    stall_after: float
    began_at: float
    fault_at: float

    @property
    def hosts_per_stage(self) -> int:
        return self.hosts // self.stages

    def stage_of(self, rank: int) -> int:
        return rank // RANKS_PER_HOST // self.hosts_per_stage

    def sequence(self, now: float) -> int:
        return 1_000 + int((min(now, self.fault_at) - self.began_at) * OPERATIONS_PER_SECOND)


class SimulatedHost:
    def __init__(self, plan: Plan, index: int) -> None:
        self.bytes_sent = 0
        self.has_verdict = False
        self._plan, self._index = plan, index
        self._ranks = list(range(index * RANKS_PER_HOST, (index + 1) * RANKS_PER_HOST))
        self._skew = random.uniform(-3_600, 3_600)
        self._first = self._definitions()
        self._spanning = [each.id for each in self._first.channels if each.id != _TENSOR]
        self._details = peer.SummarizeRequest(
            summary=self._stalled_details(terse=plan.hosts * RANKS_PER_HOST > MAX_RANKS_WITH_FULL_DETAILS)
        ).SerializeToString()
        self._orders = peer.SummarizeResponse(interval_seconds=2)
        self._stretches = peer.Stretches()
        self._inspect: list[int] = []
        self._positions_at = 0.0
        self._detailed_epoch = self._reported_sequence = 0

    async def report(self, address: str) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            method = "/rankwatch.proto.v1.PeerService/Summarize"
            call: Any = channel.stream_stream(method, None, peer.SummarizeResponse.FromString)(
                wait_for_ready=True
            )
            told = peer.Introduction(run=run_of(SECRET), secret=SECRET, member=str(self._index), job="large")
            told.world_size, told.stall_after_seconds = (
                self._plan.hosts * RANKS_PER_HOST,
                self._plan.stall_after,
            )
            await call.write(peer.SummarizeRequest(introduction=told).SerializeToString())
            due = asyncio.Event()
            await asyncio.gather(self._listen(call, due), self._speak(call, due))

    async def _listen(self, call: Any, due: asyncio.Event) -> None:
        async for orders in call:
            self._orders = orders
            self._stretches.MergeFrom(orders.stretches)
            self._inspect += orders.inspect
            self.has_verdict = self.has_verdict or bool(orders.incidents)
            if orders.urgent or orders.inspect:
                due.set()

    async def _speak(self, call: Any, due: asyncio.Event) -> None:
        while True:
            due.clear()
            data = self._summary(time.monotonic())
            self.bytes_sent += len(data)
            await call.write(data)
            # A sidecar also reports at once when a wait reaches half the threshold, and the threshold.
            now, plan = time.monotonic(), self._plan
            turns = (plan.fault_at + plan.stall_after * share + 0.15 - now for share in (0.5, 1))
            pause = min(
                [self._orders.interval_seconds * random.uniform(0.8, 1), *(t for t in turns if t > 0)]
            )
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(due.wait(), pause)

    def _summary(self, now: float) -> bytes:
        plan, own_time, summary = self._plan, now + self._skew, self._first
        self._first = peer.Summary()
        summary.sent_at, summary.troubled = own_time, now >= plan.fault_at + plan.stall_after / 2
        summary.ripe = now >= plan.fault_at + plan.stall_after + 0.1
        summary.ranks.extend(self._ranks)
        summary.heard_until.extend([own_time - 0.05] * RANKS_PER_HOST)
        summary.polled_at.extend([own_time - 0.08] * RANKS_PER_HOST)
        sequence = plan.sequence(now)
        due = (
            summary.troubled and not self._orders.terse
        ) or now >= self._positions_at + self._orders.positions_seconds
        if due and sequence != self._reported_sequence:
            self._reported_sequence, self._positions_at = sequence, now
            summary.moved_channels.extend(self._spanning)
            summary.moved_members.extend([RANKS_PER_HOST] + [1] * (len(self._spanning) - 1))
            summary.moved_sequences.extend([sequence] * len(self._spanning))
        if now < plan.fault_at:
            self._add_timings(summary.timings, sequence)
        summary.digests.stretches.CopyFrom(self._stretches)
        summary.digests.values.extend([7] * sum(self._stretches.parts))
        summary.digests.balances.extend([0] * sum(self._stretches.parts))
        for rank in self._inspect:
            summary.inspections.add(rank=rank, state="sleeping")
        self._stretches, self._inspect = peer.Stretches(), []
        summary.epoch, first = self._orders.epoch, self._orders.epoch not in (0, self._detailed_epoch)
        self._detailed_epoch = self._orders.epoch
        # Messages that are joined are merged.
        return peer.SummarizeRequest(summary=summary).SerializeToString() + (self._details if first else b"")

    def _add_timings(self, timings: peer.Timings, sequence: int) -> None:
        """As many as the lead allows."""
        allowed = self._orders.timings_per_second * self._orders.interval_seconds
        for earlier in range(round(allowed / RANKS_PER_HOST)):
            timings.ranks.extend(self._ranks)
            timings.seconds.extend(random.uniform(0.001, 0.002) for _ in self._ranks)
            same = {
                "channels": _TENSOR,
                "sequences": sequence - earlier,
                "elsewhere": 0,
                "flags": 1,
                "steps": 1,
            }
            same |= {"weights": 64, "ops": ingest.OP_ALL_REDUCE, "bytes": 2**20, "roots": -1, "sites": 1}
            for name, value in same.items():
                getattr(timings, name).extend([value] * RANKS_PER_HOST)

    def _definitions(self) -> peer.Summary:
        plan, summary = self._plan, peer.Summary()
        stride, stage = plan.hosts_per_stage * RANKS_PER_HOST, plan.stage_of(self._ranks[0])
        self._pairs: dict[tuple[int, int], int] = {}

        def define(name: str, runs: list[int], pair: tuple[int, int] | None = None) -> int:
            kind, number = "pair" if pair else "collective", len(summary.channels)
            summary.channels.add(
                id=number, kind=kind, group=name, member_runs=runs, backend="nccl", pair=pair
            )
            return number

        define("world", [0, 1, plan.hosts * RANKS_PER_HOST])
        define(f"tp{self._index}", [self._ranks[0], 1, RANKS_PER_HOST])
        for place, rank in enumerate(self._ranks):
            summary.placements.add(
                rank=rank, host=f"node-{self._index}", pid=100 + place, device=f"cuda:{place}"
            )
            define(f"dp{stage}.{place}", [stage * stride + place, RANKS_PER_HOST, plan.hosts_per_stage])
        for rank in self._ranks:
            for other in (rank - stride, rank + stride):
                for pair in ((rank, other), (other, rank)) if 0 <= other < plan.stages * stride else ():
                    self._pairs[pair] = define(
                        f"pp{rank % stride}", [rank % stride, stride, plan.stages], pair
                    )
        return summary

    def _stalled_details(self, terse: bool) -> peer.Summary:
        plan, summary = self._plan, peer.Summary()
        at, last = plan.fault_at + self._skew, plan.sequence(plan.fault_at)
        for number, op in enumerate((ingest.OP_ALL_REDUCE, ingest.OP_SEND, ingest.OP_RECV), start=1):
            summary.signatures.add(
                id=number, op=op, dtype="bfloat16", elements=4_096, call_site="train.py:188 in step"
            )
        for place, rank in enumerate(self._ranks):
            detail = summary.details.add(
                rank=rank, watched=True, active_at=[at, at], overtaken_before=[at - 1] * 2
            )
            signatures = dict.fromkeys((_WORLD, _TENSOR, _DATA + place), 1)
            signatures |= {c: 2 if pair[0] == rank else 3 for pair, c in self._pairs.items() if rank in pair}
            for channel, signature in signatures.items():
                waits = channel == self._waited_in(rank, place)
                if terse and not waits:
                    detail.idle_channels.append(channel)
                    detail.idle_sequences.append(last)
                    continue
                track = detail.tracks.add(channel=channel, started=last + waits, finished=last)
                for sequence in () if terse else (last - 1, last):
                    fields: Any = {"started_at": at - 1, "ended_at": at - 0.9, "state": ingest.EVENT_KIND_END}
                    track.operations.add(sequence=sequence, signature=signature, taken=True, **fields)
                if waits:
                    fields = {"started_at": at, "waited_at": at, "state": ring.PENDING}
                    track.operations.add(sequence=last + 1, signature=signature, taken=True, **fields)
        return summary

    def _waited_in(self, rank: int, place: int) -> int | None:
        plan = self._plan
        distance = plan.stage_of(plan.culprit) - plan.stage_of(rank)
        if distance:
            return self._pairs[
                rank + plan.hosts_per_stage * RANKS_PER_HOST * (1 if distance > 0 else -1), rank
            ]
        if plan.culprit in self._ranks:
            return None if rank == plan.culprit else _TENSOR
        return _DATA + place
