"""A host of eight ranks in a job with tensor, data, expert and pipeline groups, as its lead hears it.

A tensor group is one host, and a pipeline stage is a block of hosts. At `fault_at`, one rank stops calling:
its tensor group waits for it, its stage waits in the data groups, and the other stages wait for messages.
Or that rank makes one wrong call in its data group, or sends too much to its experts, and the job runs on.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass
from typing import Any

from rankwatch.daemon.cluster import wire
from rankwatch.daemon.cluster.digests import bounds, channel_key, range_key
from rankwatch.daemon.cluster.member.reporter import connecting_seconds
from rankwatch.daemon.cluster.member.screening import SPREAD, round_ranges
from rankwatch.daemon.sources.peers.writer import OPERATION, RANK, SIGNATURE, TRACK
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group, Operation, Rank, State, Track
from rankwatch.proto.membership import run_of
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

RANKS_PER_HOST = 8
SECRET = "benchmark"
OPERATIONS_PER_SECOND = 100  # on each of a rank's channels
MOST_EXPERTS = 64

_WORLD, _TENSOR, _DATA, _EXPERT = 0, 1, 2, 10  # channel ids; the last two take eight each
_FIRST_SEQUENCE = 10_000
_EXPERTS = range(_EXPERT, _EXPERT + RANKS_PER_HOST)
_ANY_CHANNEL = Channel(ChannelKind.COLLECTIVE, None, "nccl", ())
_CALLS: dict[str, dict[str, Any]] = {
    **{op: {"op": op} for op in ("all_reduce", "send", "recv")},
    "all_to_all": {"op": "all_to_all", "send_splits": (64,), "receive_splits": (64,)},
    "mismatch": {"op": "broadcast"},
    "splits": {"op": "all_to_all", "send_splits": (65,), "receive_splits": (64,)},
}
_SIGNATURES = [
    SIGNATURE.encode(Signature(dtype="bfloat16", elements=4_096, call_site="train.py:188 in step", **call))
    for call in _CALLS.values()
]
_IDS = {name: number for number, name in enumerate(_CALLS, start=1)}


@dataclass
class Plan:
    hosts: int
    stages: int
    culprit: int
    stall_after: float
    fault: str  # "absent", "mismatch" or "splits"
    began_at: float = math.inf
    fault_at: float = math.inf
    fault_sequence: int = 2**40

    def strike_after(self, at: float) -> None:
        """Just after a round range has ended, so that the next one takes longest to."""
        self.fault_sequence = self.sequence(at) // 512 * 512 + 513
        self.fault_at = self.began_at + (self.fault_sequence - _FIRST_SEQUENCE) / OPERATIONS_PER_SECOND

    @property
    def ranks(self) -> int:
        return self.hosts * RANKS_PER_HOST

    @property
    def stalls_at(self) -> float:
        return self.fault_at if self.fault == "absent" else math.inf

    @property
    def hosts_per_stage(self) -> int:
        return self.hosts // self.stages

    @property
    def experts(self) -> int:
        return min(self.hosts_per_stage, MOST_EXPERTS)

    def stage_of(self, rank: int) -> int:
        return rank // RANKS_PER_HOST // self.hosts_per_stage

    def sequence(self, now: float) -> int:
        if now >= self.stalls_at:
            return self.fault_sequence
        return _FIRST_SEQUENCE + math.floor((now - self.began_at) * OPERATIONS_PER_SECOND)


class SimulatedHost(asyncio.Protocol):
    def __init__(self, plan: Plan, index: int) -> None:
        self.bytes_sent = 0
        self.has_verdict = False
        self.problem = ""
        self._plan, self._index = plan, index
        self._ranks = list(range(index * RANKS_PER_HOST, (index + 1) * RANKS_PER_HOST))
        self._skew = random.uniform(-3_600, 3_600)
        first = self._definitions()
        self._definitions_to_send = first.SerializeToString()
        self._spanning = [each.id for each in first.channels if each.id != _TENSOR]
        self._keys = [_key_of(each) for each in first.channels]
        self._odd_channel = None
        if plan.culprit in self._ranks and plan.fault != "absent":
            self._odd_channel = (
                _DATA if plan.fault == "mismatch" else _EXPERT
            ) + plan.culprit % RANKS_PER_HOST
        self._waits = self._stalled_waits(first).SerializeToString()
        self._orders = peer.SummarizeResponse(interval_seconds=max(connecting_seconds(plan.ranks), 0.1))
        self._asked = peer.SummarizeResponse()
        self._inspect: list[int] = []
        self._received, self._to_skip = b"", len(wire.GREETING)
        self._delay = random.random()  # as a share of the time over which hosts spread a change
        self._detailed_epoch = self._reported_sequence = self._digested = 0
        self._digested_at = -math.inf

    def connection_made(self, transport: Any) -> None:
        told = peer.Introduction(run=run_of(SECRET), secret=SECRET, member=str(self._index), job="large")
        told.world_size, told.stall_after_seconds = self._plan.ranks, self._plan.stall_after
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._timer = self._loop.call_soon(self._speak)
        transport.write(wire.GREETING + wire.framed(told))

    def connection_lost(self, error: Exception | None) -> None:
        self.problem = self.problem or f"the lead closed a connection ({error})"
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        received, self._to_skip = self._received + data[self._to_skip :], max(self._to_skip - len(data), 0)
        while len(received) >= (end := wire.LENGTH_BYTES + int.from_bytes(received[:4], "big")):
            self._take(peer.SummarizeResponse.FromString(received[wire.LENGTH_BYTES : end]))
            received = received[end:]
        self._received = received

    def _take(self, orders: peer.SummarizeResponse) -> None:
        if self._orders.screened_out:
            self._reported_sequence = 0
        is_sooner = orders.interval_seconds < self._orders.interval_seconds / 2
        self._orders, self._asked = orders, orders if orders.round else self._asked
        self._inspect += orders.inspect
        self.has_verdict, self.problem = self.has_verdict or bool(orders.incidents), orders.refusal
        if orders.urgent or orders.inspect or is_sooner:
            self._timer.cancel()
            self._timer = self._loop.call_soon(self._speak)

    def _speak(self) -> None:
        now = time.monotonic()
        # Messages that are joined are merged.
        data, self._definitions_to_send = (
            self._definitions_to_send + self._summary(now).SerializeToString(),
            b"",
        )
        self.bytes_sent += len(data)
        self._transport.write(len(data).to_bytes(wire.LENGTH_BYTES, "big") + data)
        self._timer = self._loop.call_at(self._next_turn(now), self._speak)

    def _next_turn(self, now: float) -> float:
        """A sidecar also reports when a wait reaches half the threshold, and if examined the threshold."""
        plan, orders = self._plan, self._orders
        usual = now + orders.interval_seconds * random.uniform(0.8, 1)
        half = plan.stalls_at + plan.stall_after / 2 + 0.15
        turns = [half, half + plan.stall_after / 2]
        if orders.screened_out:
            turns = [half + self._delay * SPREAD * orders.heartbeat_seconds]
        if orders.screened_out and self._odd_channel and plan.fault_at < math.inf:
            # The worst case: it reports just before the range with its fault ends, then a heartbeat later.
            moved = OPERATIONS_PER_SECOND * orders.heartbeat_seconds
            ranges = round_ranges(plan.fault_sequence, plan.fault_sequence + int(moved), moved)
            too_early = plan.fault_at + (next(ranges)[1] - plan.fault_sequence - 5) / OPERATIONS_PER_SECOND
            usual = now + ((too_early - now - 0.5) % orders.interval_seconds + 0.5)
        return min([usual, *(at for at in turns if at > now)])

    def _summary(self, now: float) -> peer.Summary:
        plan, orders, own_time = self._plan, self._orders, now + self._skew
        summary = peer.Summary(sent_at=own_time, ranks=self._ranks, epoch=orders.epoch)
        waited = now - plan.stalls_at
        summary.alarm = (waited >= plan.stall_after / 2) + (waited >= plan.stall_after + 0.1)
        summary.heard_until.extend([own_time - 0.05] * RANKS_PER_HOST)
        summary.polled_at.extend([own_time - 0.08] * RANKS_PER_HOST)
        sequence = plan.sequence(now)
        summary.progress.steps, summary.progress.started_at = sequence // 100, plan.began_at + self._skew
        summary.progress.progressed_at = min(now, plan.stalls_at) + self._skew
        summary.progress.marked_steps.append(sequence // 100)
        summary.progress.marked_at.append(summary.progress.progressed_at)
        if orders.heartbeat_seconds:
            self._add_round_digests(summary.round_digests, sequence, now)
            if summary.alarm and self._waits:
                waits, self._waits = peer.Waits.FromString(self._waits), b""
                for each in waits.classes:
                    each.point |= range_key(0, 0, sequence + 1)
                summary.waits = waits.SerializeToString()
        if now < plan.stalls_at:
            self._add_timings(summary.timings, sequence)
        if not orders.screened_out and sequence != self._reported_sequence:
            self._reported_sequence = sequence
            summary.moved_channels.extend(self._spanning)
            summary.moved_members.extend([RANKS_PER_HOST] + [1] * (len(self._spanning) - 1))
            summary.moved_sequences.extend([sequence] * len(self._spanning))
        asked, summary.round = self._asked.ranges, self._asked.round
        for channel, *whole in zip(asked.channels, asked.after, asked.until, asked.parts, strict=True):
            for after, until in itertools.pairwise(bounds(*whole)):
                self._add_digests(summary.asked_digests, [channel], after, until)
        for rank in self._inspect:
            summary.inspections.add(rank=rank, state="sleeping")
        if orders.epoch not in (0, self._detailed_epoch):
            summary.MergeFrom(self._details(now))
        self._asked, self._inspect, self._detailed_epoch = peer.SummarizeResponse(), [], orders.epoch
        return summary

    def _add_round_digests(self, told: peer.Digests, sequence: int, now: float) -> None:
        heartbeat, seconds = self._orders.heartbeat_seconds, now - self._digested_at
        if seconds >= heartbeat / 2:
            rate = (sequence - self._plan.sequence(now - min(seconds, 60))) / min(seconds, 60)
            self._digested, self._digested_at = self._digested or sequence, now
            for after, until in round_ranges(self._digested, sequence, rate * heartbeat):
                self._add_digests(told, self._spanning, after, until)
                self._digested = until

    def _add_digests(self, told: peer.Digests, channels: list[int], after: int, until: int) -> None:
        odd = self._odd_channel if after < self._plan.fault_sequence <= until else None
        low, value, keys = range_key(0, after, until), 2**63 + after * until, self._keys
        told.keys.extend([keys[each] | low for each in channels])
        told.values.extend([value + (each == odd and each not in _EXPERTS) for each in channels])
        if experts := [each for each in _EXPERTS if each in channels]:
            told.balance_keys.extend([keys[each] | low for each in experts])
            # Those of neighbouring hosts cancel out.
            told.balances.extend(
                [(value if self._index % 2 else 2**64 - value) + (n == odd) for n in experts]
            )
            told.members_here.extend([1] * len(experts))
            told.members.extend([self._plan.experts] * len(experts))
            told.may_be_positive.extend([False] * len(experts))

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
                point = self._keys[number]  # and later the sequence number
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
        for place in range(RANKS_PER_HOST):
            first = self._index // plan.experts * plan.experts * RANKS_PER_HOST + place
            define(f"ep{first}", [first, RANKS_PER_HOST, plan.experts])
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
            calls = dict.fromkeys((_WORLD, _TENSOR, _DATA + place), "all_reduce")
            calls[_EXPERT + place] = "all_to_all"
            calls |= {c: "send" if p[0] == number else "recv" for p, c in self._pairs.items() if number in p}
            for channel, call in calls.items():
                waits = now >= plan.stalls_at and channel == self._waited_in(number, place)
                track = Track(rank, _ANY_CHANNEL, started=last + waits, finished=last)
                told = detail.tracks.add(channel=channel, fields=TRACK.encode(track))
                for sequence in sorted({last - 1, last, *filter(None, [focuses.get(channel)])}):
                    is_odd = (channel, sequence) == (self._odd_channel, plan.fault_sequence)
                    ended = Operation(track, sequence, None, at - 1, 0, False, State.FINISHED, True, at - 0.9)
                    told.operations.add(
                        signature=_IDS[plan.fault if is_odd else call], fields=OPERATION.encode(ended)
                    )
                if waits:
                    pending = Operation(track, last + 1, None, at, taken=True, waited_at=at)
                    told.operations.add(signature=_IDS[call], fields=OPERATION.encode(pending))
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
    channel = Channel(ChannelKind(definition.kind), group, definition.backend, members)
    return range_key(channel_key(channel), 0, 0)
