"""A host of eight ranks in a job with tensor, data and pipeline groups, as its lead hears it.

A tensor group is one host, and a pipeline stage is a block of hosts. At `fault_at`, one rank stops calling:
its tensor group waits for it, its stage waits in the data groups, and the other stages wait for messages.
Or that rank makes one wrong call in its data group, and the job runs on.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import grpc

from rankwatch.common.limits import MAX_RANKS_UNSCREENED
from rankwatch.daemon.cluster.digests import bounds
from rankwatch.daemon.cluster.keys import SEQUENCE_BITS, channel_key, cut_key
from rankwatch.daemon.cluster.member.screening import EPOCH
from rankwatch.daemon.sources.peers.writer import OPERATION, RANK, SIGNATURE, TRACK
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group, Operation, Rank, State, Track
from rankwatch.proto.membership import run_of
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

RANKS_PER_HOST = 8
SECRET = "benchmark"
OPERATIONS_PER_SECOND = 100  # on each of a rank's channels

_WORLD, _TENSOR, _DATA = 0, 1, 2  # channel ids; the data groups take eight
_ANY_CHANNEL = Channel(ChannelKind.COLLECTIVE, None, "nccl", ())
_SIGNATURES = [
    SIGNATURE.encode(Signature(op, "bfloat16", elements=4_096, call_site="train.py:188 in step"))
    for op in ("all_reduce", "send", "recv", "broadcast")
]


@dataclass(frozen=True)
class Plan:
    hosts: int
    stages: int
    culprit: int
    stall_after: float
    began_at: float
    fault_at: float
    is_mismatch: bool

    @property
    def ranks(self) -> int:
        return self.hosts * RANKS_PER_HOST

    @property
    def stalls_at(self) -> float:
        return math.inf if self.is_mismatch else self.fault_at

    @cached_property
    def odd_sequence(self) -> int:
        return self.sequence(self.fault_at) if self.is_mismatch else 2**62

    @property
    def hosts_per_stage(self) -> int:
        return self.hosts // self.stages

    def stage_of(self, rank: int) -> int:
        return rank // RANKS_PER_HOST // self.hosts_per_stage

    def sequence(self, now: float) -> int:
        return 1_000 + int((min(now, self.stalls_at) - self.began_at) * OPERATIONS_PER_SECOND)


class SimulatedHost:
    def __init__(self, plan: Plan, index: int) -> None:
        self.bytes_sent = 0
        self.has_verdict = False
        self._plan, self._index = plan, index
        self._ranks = list(range(index * RANKS_PER_HOST, (index + 1) * RANKS_PER_HOST))
        self._skew = random.uniform(-3_600, 3_600)
        first = self._definitions()
        self._definitions_to_send = peer.SummarizeRequest(summary=first).SerializeToString()
        self._spanning = [each.id for each in first.channels if each.id != _TENSOR]
        self._keys = [_key_of(each) for each in first.channels]
        self._odd_channel = _DATA + plan.culprit % RANKS_PER_HOST if plan.culprit in self._ranks else None
        self._waits = self._stalled_waits(first).SerializeToString()
        self._orders = peer.SummarizeResponse(interval_seconds=max(2, plan.hosts / 1_024))
        self._stretches = peer.Stretches()
        self._inspect: list[int] = []
        self._due = asyncio.Event()
        self._positions_at = 0.0
        self._delay = random.random()  # as a share of the time over which the lead has changes spread
        self._detailed_epoch = self._reported_sequence = self._cut = 0

    async def report(self, channel: grpc.aio.Channel) -> None:
        plan = self._plan
        if plan.ranks > MAX_RANKS_UNSCREENED:
            await asyncio.sleep(random.uniform(0, self._orders.interval_seconds))
        method = "/rankwatch.proto.v1.PeerService/Summarize"
        call: Any = channel.stream_stream(method, None, peer.SummarizeResponse.FromString)(
            wait_for_ready=True
        )
        told = peer.Introduction(run=run_of(SECRET), secret=SECRET, member=str(self._index), job="large")
        told.world_size, told.stall_after_seconds = plan.ranks, plan.stall_after
        await call.write(peer.SummarizeRequest(introduction=told).SerializeToString())
        await asyncio.gather(self._listen(call), self._speak(call))

    async def _listen(self, call: Any) -> None:
        async for orders in call:
            if orders.examined > self._orders.examined:
                self._reported_sequence = 0
            self._orders = orders
            self._stretches.MergeFrom(orders.stretches)
            self._inspect += orders.inspect
            self.has_verdict = self.has_verdict or bool(orders.incidents)
            if orders.urgent or orders.inspect or orders.histories:
                self._due.set()

    async def _speak(self, call: Any) -> None:
        while True:
            self._due.clear()
            data = self._summary(time.monotonic())
            self.bytes_sent += len(data)
            await call.write(data)
            usual = self._orders.interval_seconds * random.uniform(0.8, 1)
            pause = min([usual, *(at - time.monotonic() for at in self._turns() if at > time.monotonic())])
            timer = asyncio.get_running_loop().call_later(pause, self._due.set)
            await self._due.wait()
            timer.cancel()

    def _turns(self) -> list[float]:
        """A sidecar also reports when a wait reaches half the threshold, and if examined the threshold."""
        plan, orders = self._plan, self._orders
        half = plan.stalls_at + plan.stall_after / 2 + 0.15
        if orders.screening_seconds and not orders.examined:
            return [half + self._delay * orders.screening_seconds]
        return [half, half + plan.stall_after / 2]

    def _summary(self, now: float) -> bytes:
        plan, orders, own_time = self._plan, self._orders, now + self._skew
        summary = peer.Summary(sent_at=own_time, ranks=self._ranks, epoch=orders.epoch)
        summary.troubled = now >= plan.stalls_at + plan.stall_after / 2
        summary.ripe = now >= plan.stalls_at + plan.stall_after + 0.1
        summary.heard_until.extend([own_time - 0.05] * RANKS_PER_HOST)
        summary.polled_at.extend([own_time - 0.08] * RANKS_PER_HOST)
        sequence = plan.sequence(now)
        summary.progress.steps, summary.progress.started_at = sequence // 100, plan.began_at + self._skew
        summary.progress.progressed_at = min(now, plan.stalls_at) + self._skew
        summary.progress.marked_steps.append(sequence // 100)
        summary.progress.marked_at.append(summary.progress.progressed_at)
        if orders.screening_seconds:
            self._add_cuts(summary, sequence)
            if summary.troubled and self._waits:
                summary.waits, self._waits = self._waits, b""
        elif now < plan.stalls_at:
            self._add_timings(summary.timings, sequence)
        if orders.examined or not orders.screening_seconds:
            self._add_positions(summary, sequence, now)
        self._add_digests(summary.digests)
        for rank in self._inspect:
            summary.inspections.add(rank=rank, state="sleeping")
        if orders.epoch not in (0, self._detailed_epoch):
            summary.MergeFrom(self._details(now))
        self._stretches, self._inspect, self._detailed_epoch = peer.Stretches(), [], orders.epoch
        # Messages that are joined are merged.
        first, self._definitions_to_send = self._definitions_to_send, b""
        return first + peer.SummarizeRequest(summary=summary).SerializeToString()

    def _add_positions(self, summary: peer.Summary, sequence: int, now: float) -> None:
        is_urgent = summary.troubled and not self._orders.terse
        is_due = is_urgent or now >= self._positions_at + self._orders.positions_seconds
        if is_due and sequence != self._reported_sequence:
            self._reported_sequence, self._positions_at = sequence, now
            summary.moved_channels.extend(self._spanning)
            summary.moved_members.extend([RANKS_PER_HOST] + [1] * (len(self._spanning) - 1))
            summary.moved_sequences.extend([sequence] * len(self._spanning))

    def _add_digests(self, digests: peer.Digests) -> None:
        asked, odd = self._stretches, self._plan.odd_sequence
        digests.stretches.CopyFrom(asked)
        digests.balances.extend([0] * sum(asked.parts))
        for channel, after, until, parts in zip(
            asked.channels, asked.after, asked.until, asked.parts, strict=True
        ):
            edges = itertools.pairwise(bounds(after, until, parts))
            digests.values.extend(
                7 + (channel == self._odd_channel and low < odd <= high) for low, high in edges
            )

    def _add_cuts(self, summary: peer.Summary, sequence: int) -> None:
        apart, odd = (
            2 ** int(math.log2(OPERATIONS_PER_SECOND * self._orders.cut_seconds / 2)),
            self._plan.odd_sequence,
        )
        after, self._cut = self._cut or sequence, sequence
        for cut in range(after // apart * apart + apart, sequence + 1, apart):
            differs = odd <= cut and (odd - 1) // EPOCH == (cut - 1) // EPOCH
            summary.cut_keys.extend([cut_key(self._keys[each], cut) for each in self._spanning])
            summary.cut_digests.extend(
                [2**31 + cut + (differs and each == self._odd_channel) for each in self._spanning]
            )

    def _stalled_waits(self, definitions: peer.Summary) -> peer.Waits:
        waits = peer.Waits()
        for place, rank in enumerate(self._ranks):
            if (number := self._waited_in(rank, place)) is None:
                continue
            channel = definitions.channels[number]
            if channel.pair:
                waits.pair_ranks.append(rank)
                waits.pair_peers.append(channel.pair[0])
            else:
                point = (self._keys[number] << SEQUENCE_BITS) + self._plan.sequence(self._plan.fault_at) + 1
                waits.classes.add(point=point, call=1, ranks=[rank], member_runs=channel.member_runs)
        return waits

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

    def _details(self, now: float) -> peer.Summary:
        plan, summary = self._plan, peer.Summary()
        at, last = min(now, plan.stalls_at) + self._skew, plan.sequence(now)
        summary.signatures.extend(_SIGNATURES)
        focuses = {each.channel: each.sequence for each in self._orders.focuses}
        for place, number in enumerate(self._ranks):
            rank = Rank(number, active_at=[at, at], overtaken_before=[at - 1] * 2)
            detail = summary.details.add(rank=number, fields=RANK.encode(rank))
            signatures = dict.fromkeys((_WORLD, _TENSOR, _DATA + place), 1)
            signatures |= {
                c: 2 if ends[0] == number else 3 for ends, c in self._pairs.items() if number in ends
            }
            for channel, signature in signatures.items():
                waits = now >= plan.stalls_at and channel == self._waited_in(number, place)
                track = Track(rank, _ANY_CHANNEL, started=last + waits, finished=last)
                told = detail.tracks.add(channel=channel, fields=TRACK.encode(track))
                for sequence in sorted({last - 1, last, *filter(None, [focuses.get(channel)])}):
                    is_odd = (channel, sequence) == (self._odd_channel, plan.odd_sequence)
                    ended = Operation(track, sequence, None, at - 1, 0, False, State.FINISHED, True, at - 0.9)
                    told.operations.add(signature=4 if is_odd else signature, fields=OPERATION.encode(ended))
                if waits:
                    pending = Operation(track, last + 1, None, at, taken=True, waited_at=at)
                    told.operations.add(signature=signature, fields=OPERATION.encode(pending))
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


def _key_of(definition: peer.ChannelDefinition) -> int:
    first, step, count = definition.member_runs
    members = tuple(definition.pair) or range(first, first + step * count, step)
    group = Group(definition.group, "", ())
    return channel_key(Channel(ChannelKind(definition.kind), group, definition.backend, members))
