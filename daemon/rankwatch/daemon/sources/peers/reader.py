"""Reads a host's channels and ranks into the lead's snapshot. Nothing that a peer sends is trusted."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from rankwatch.daemon.model.reconcile import MAX_DIVERGENCES
from rankwatch.daemon.model.snapshot import (
    Channel,
    ChannelKind,
    Checkpoint,
    CheckpointFailure,
    Departure,
    Divergence,
    Group,
    Job,
    Operation,
    Rank,
    State,
    Track,
)
from rankwatch.daemon.sources.peers.writer import STATES
from rankwatch.daemon.sources.relay.checkpoints import MAX_CHECKPOINTS_AT_ONCE
from rankwatch.daemon.sources.relay.definitions import (
    MAX_MEMBERSHIPS_PER_JOB,
    failure_code,
    failure_of,
    short,
    signature_of,
)
from rankwatch.daemon.sources.relay.departures import raised_exception
from rankwatch.daemon.sources.relay.feed import MAX_BLIND_SPOTS
from rankwatch.daemon.sources.validation import Malformed, require, require_ranks, within
from rankwatch.proto import ring as layout
from rankwatch.proto.limits import MAX_LANES_PER_RANK
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_CHANNELS_PER_JOB = 1_000_000
MAX_OPERATIONS_PER_TRACK = 128

_STATES = {number: state for state, number in STATES.items()}
_KINDS = {kind.value: kind for kind in ChannelKind}


class Channels:
    """The job's groups and channels, each made once however many hosts define it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._memberships = 0
        self._members: dict[Group, frozenset[int]] = {}

    def is_member(self, channel: Channel, rank: int) -> bool:
        if channel.kind is ChannelKind.PAIR:
            return rank in channel.members
        return channel.group is None or rank in self._members[channel.group]

    def define(self, message: peer.ChannelDefinition) -> Channel:
        require(message.kind in _KINDS, "a channel has an unknown kind")
        kind, pair, job = _KINDS[message.kind], tuple(message.pair), self._job
        group = None if kind is ChannelKind.CREATION else self._group(message)
        key = kind, group, short(message.backend), message.tag, pair, short(message.variant)
        if key not in job.channels:
            within(len(job.channels) + 1, MAX_CHANNELS_PER_JOB, "channels in a job")
            require(len(pair) == 2 * (kind is ChannelKind.PAIR), "a pair needs a source and a destination")
            require_ranks(pair, job.world_size, "a pair")
            members = pair or (group.members if group else range(job.world_size))
            job.channels[key] = Channel(kind, group, key[2], members, message.tag)
        return job.channels[key]

    def _group(self, message: peer.ChannelDefinition) -> Group:
        runs, job = tuple(message.member_runs), self._job
        key = short(message.group), runs, message.incarnation
        if key not in job.groups:
            require(runs and len(runs) % 3 == 0 and min(runs[2::3]) > 0, "a group's members are malformed")
            within(sum(runs[2::3]), job.world_size, "members in a group")
            within(
                self._memberships + sum(runs[2::3]), MAX_MEMBERSHIPS_PER_JOB, "memberships in a job's groups"
            )
            members = tuple(layout.unpack_ranks(list(runs[at : at + 3]) for at in range(0, len(runs), 3)))
            require(
                min(members) >= 0 and len(set(members)) == len(members), "a group's members are not distinct"
            )
            require_ranks(members, job.world_size, "a group")
            require(0 <= message.timeout_seconds < math.inf, "a group's timeout must be finite")
            self._memberships += len(members)
            job.groups[key] = Group(
                key[0], short(message.description), members, message.timeout_seconds or None
            )
            self._members[job.groups[key]] = frozenset(members)
        return job.groups[key]


class DetailReader:
    """For one summary. `offset` turns the host's clock into the lead's."""

    def __init__(
        self, job: Job, known: Channels, ids: Sequence[Channel], summary: peer.Summary, offset: float
    ) -> None:
        self._known, self._ids, self._offset = known, ids, offset
        self._world_size = job.world_size
        for each in summary.signatures:
            require_ranks([*each.members, each.root], job.world_size, "a signature")
        self._signatures = {each.id: signature_of(each) for each in summary.signatures}

    def read(self, rank: Rank, detail: peer.RankDetail) -> None:
        require(
            len(detail.active_at) == len(detail.overtaken_before) == 2, "a rank needs times for two flows"
        )
        within(len(detail.tracks) + len(detail.idle_channels), MAX_LANES_PER_RANK, "tracks of one rank")
        forget_tracks(rank)
        rank.watched, rank.stopped, rank.recovered = detail.watched, detail.stopped, detail.recovered
        rank.relay_lost = detail.relay_lost
        rank.active_at = list(map(self._at, detail.active_at))
        rank.overtaken_before = list(map(self._at, detail.overtaken_before))
        rank.stop_signal_at = self._at(detail.stop_signal_at) if detail.HasField("stop_signal_at") else None
        rank.blind_spots = list(map(short, detail.blind_spots[:MAX_BLIND_SPOTS]))
        rank.departure = self._departure(detail.departure) if detail.HasField("departure") else None
        rank.exclusive_gpus = {short(gpu.device): short(gpu.uuid) for gpu in detail.gpus[:64]}
        self._checkpoints(rank, detail)
        batches: dict[float, Operation] = {}
        for track in detail.tracks:
            self._track(rank, track, batches)
        for number, sequence in zip(detail.idle_channels, detail.idle_sequences, strict=False):
            channel = self._channel(rank, number)
            idle = channel.tracks[rank.number] = Track(rank, channel)
            idle.started = idle.finished = sequence
            channel.finished = max(channel.finished, sequence)
            rank.tracks.append(idle)

    def _channel(self, rank: Rank, number: int) -> Channel:
        if number < len(self._ids):
            channel = self._ids[number]
            if rank.number not in channel.tracks and self._known.is_member(channel, rank.number):
                return channel
        raise Malformed("a track names a channel that is undefined, not its rank's, or named twice")

    def _at(self, time: float) -> float:
        require(time == time, "a time is not a number")
        return time + self._offset

    def _departure(self, told: peer.DepartureDetail) -> Departure:
        return Departure(
            left_at=self._at(told.left_at),
            destroyed=told.destroyed,
            raised=told.raised,
            exited_at=self._at(told.exited_at) if told.HasField("exited_at") else None,
            ended_at=self._at(told.ended_at) if told.HasField("ended_at") else None,
            exception=raised_exception(told.exception) if told.HasField("exception") else None,
            code=failure_code(told.code),
            exit_status=told.exit_status if told.HasField("exit_status") else None,
            oom_kills=told.oom_kills,
            with_relay=told.with_relay,
            container=told.container,
            resident_bytes=told.resident_bytes,
            cgroup_bytes=told.cgroup_bytes,
            cgroup_limit_bytes=told.cgroup_limit_bytes,
        )

    def _checkpoints(self, rank: Rank, detail: peer.RankDetail) -> None:
        rank.checkpoints, rank.checkpoint_failure = {}, None
        for step in detail.checkpoints[:MAX_CHECKPOINTS_AT_ONCE]:
            rank.checkpoints[short(step.thread)] = Checkpoint(
                short(step.operation),
                short(step.phase),
                0,
                short(step.planner),
                step.planned_items,
                step.planned_bytes,
            )
        if detail.HasField("checkpoint_failure"):
            step, at = detail.checkpoint_failure, self._at(detail.checkpoint_failed_at)
            error = raised_exception(step.exception)
            rank.checkpoint_failure = CheckpointFailure(
                at, short(step.operation), short(step.failed_in), error
            )

    def _track(self, rank: Rank, told: peer.TrackDetail, batches: dict[float, Operation]) -> None:
        channel = self._channel(rank, told.channel)
        within(len(told.operations), MAX_OPERATIONS_PER_TRACK, "operations in a track")
        track = channel.tracks[rank.number] = Track(
            rank,
            channel,
            base=told.base,
            base_is_exact=not told.base_is_inexact,
            counted=not told.uncounted,
            started=told.started,
            counter_started=told.counter_started,
            finished=told.finished,
            has_unknown_pending=told.has_unknown_pending,
            last_end_unobserved=told.last_end_unobserved,
            closed_at=self._at(told.closed_at) if told.HasField("closed_at") else None,
        )
        rank.tracks.append(track)
        channel.finished = max(channel.finished, track.finished)
        for each in told.operations:
            operation = track.recent[each.sequence] = self._operation(track, each)
            if operation.state is State.PENDING:
                track.pending[each.sequence] = operation
            if each.HasField("batch_at"):
                operation.batch = batches.setdefault(each.batch_at, operation)
        if told.partings:
            channel.divergences = list(map(self._divergence, told.partings[:MAX_DIVERGENCES]))

    def _operation(self, track: Track, told: peer.OperationDetail) -> Operation:
        state, flags = _STATES.get(told.state, State.UNOBSERVED), told.flags
        signature = self._signatures.get(told.signature)
        operation = Operation(track, told.sequence, signature, self._at(told.started_at), told.step)
        operation.state, operation.taken, operation.backend_sequence = (
            state,
            told.taken,
            told.backend_sequence,
        )
        if flags:
            operation.raced, operation.blocking = bool(flags & layout.RACED), bool(flags & layout.BLOCKING)
            operation.posted, operation.end_hidden = (
                bool(flags & layout.POSTED),
                bool(flags & layout.END_HIDDEN),
            )
        if told.HasField("ended_at"):
            operation.ended_at = self._at(told.ended_at)
        if told.HasField("waited_at"):
            operation.waited_at = self._at(told.waited_at)
        if state is State.FAILED:
            operation.failure = failure_of(told.failure)
            if told.first_failure:
                track.rank.failed = operation
        return operation

    def _divergence(self, told: peer.PartingDetail) -> Divergence:
        require_ranks(told.ranks, self._world_size, "a divergence")
        require(
            told.kind != "step" or all(v.isdecimal() and len(v) < 21 for v in told.values),
            "a step is no number",
        )
        ranks = defaultdict(list)
        for number, value in zip(told.ranks, told.values, strict=False):
            ranks[short(value)].append(number)
        return Divergence(
            short(told.kind), told.sequence, {value: tuple(each) for value, each in ranks.items()}
        )


def forget_tracks(rank: Rank) -> None:
    for track in rank.tracks:
        del track.channel.tracks[rank.number]
    rank.tracks, rank.failed = [], None
