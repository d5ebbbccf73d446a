"""Reads a host's ranks into the lead's snapshot."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from rankwatch.common.limits import MAX_HARDWARE_EVENTS, MAX_LANES_PER_RANK
from rankwatch.daemon.sources.peers import writer
from rankwatch.daemon.sources.peers.channels import Channels
from rankwatch.daemon.sources.validation import Malformed, require, within
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN, Signature
from rankwatch.diagnosis.model.snapshot import Channel, Divergence, Job, Operation, Rank, State
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_OPERATIONS_PER_TRACK = 128
# Most hosts send the same few signatures.
_MAX_CACHED_BYTES = 4_096
_cached_signature = functools.lru_cache(maxsize=1_024)(writer.SIGNATURE.decode)


class DetailReader:
    """For one summary. `offset` turns the host's clock into the lead's."""

    def __init__(
        self, job: Job, known: Channels, ids: Sequence[Channel], summary: peer.Summary, offset: float
    ) -> None:
        self._known, self._ids, self._offset = known, ids, offset
        self._world_size = job.world_size
        self._signatures = dict(enumerate(map(self._signature, summary.signatures), start=1))

    def read(self, rank: Rank, detail: peer.RankDetail) -> None:
        within(len(detail.tracks), MAX_LANES_PER_RANK, "tracks of one rank")
        forget_tracks(rank)
        writer.RANK.update(rank, detail.fields, self._offset, number=rank.number)
        batches: dict[float, Operation] = {}
        for track in detail.tracks:
            self._track(rank, track, batches)

    def read_history(self, told: peer.CallHistory) -> None:
        require(told.channel < len(self._ids), "a history names an undefined channel")
        self._ids[told.channel].histories[told.rank] = writer.HISTORY.decode(told.fields)

    def _signature(self, data: bytes) -> Signature:
        signature = (_cached_signature if len(data) <= _MAX_CACHED_BYTES else writer.SIGNATURE.decode)(data)
        is_sound = signature.flow in (MAIN, BACKGROUND) and self._are_ranks(signature.members)
        require(is_sound, "a signature has an unknown flow or member")
        return signature

    def _are_ranks(self, numbers: Sequence[int]) -> bool:
        return not numbers or 0 <= min(numbers) <= max(numbers) < self._world_size

    def _channel(self, rank: Rank, number: int) -> Channel:
        if number < len(self._ids):
            channel = self._ids[number]
            if rank.number not in channel.tracks and self._known.is_member(channel, rank.number):
                return channel
        raise Malformed("a track names a channel that is undefined, not its rank's, or named twice")

    def _track(self, rank: Rank, told: peer.TrackDetail, batches: dict[float, Operation]) -> None:
        channel, offset = self._channel(rank, told.channel), self._offset
        within(len(told.operations), MAX_OPERATIONS_PER_TRACK, "operations in a track")
        track = writer.TRACK.decode(told.fields, offset, rank=rank, channel=channel)
        channel.tracks[rank.number] = track
        rank.tracks.append(track)
        channel.finished = max(channel.finished, track.finished)
        for each in told.operations:
            signature = self._signatures.get(each.signature)
            operation = writer.OPERATION.decode(each.fields, offset, track=track, signature=signature)
            track.recent[operation.sequence] = operation
            if operation.failure and each.first_failure:
                rank.failed = operation
            if operation.state is State.PENDING:
                track.pending[operation.sequence] = operation
            if each.HasField("batch_at"):
                operation.batch = batches.setdefault(each.batch_at, operation)
        if told.divergences:
            channel.divergences = [self._divergence(told.divergences[0])]

    def _divergence(self, data: bytes) -> Divergence:
        divergence = writer.DIVERGENCE.decode(data)
        for step, ranks in divergence.ranks_by_value.items():
            require(step.isdecimal() and ranks and self._are_ranks(ranks), "a divergence is malformed")
        return divergence


def read_hardware(rank: Rank, data: bytes, offset: float) -> None:
    told = writer.HARDWARE.decode(data, offset, number=rank.number)
    within(len(told.hardware), MAX_HARDWARE_EVENTS, "hardware events of one rank")
    require(all(math.isfinite(e.began_at + e.last_at) for e in told.hardware), "an event has no time")
    rank.hardware[:], rank.measurement_gaps[:] = told.hardware, told.measurement_gaps


def forget_tracks(rank: Rank) -> None:
    for track in rank.tracks:
        del track.channel.tracks[rank.number]
    rank.tracks, rank.failed = [], None
