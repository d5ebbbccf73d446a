"""Reads a host's ranks into the lead's snapshot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rankwatch.common.limits import MAX_LANES_PER_RANK
from rankwatch.daemon.sources.peers import codec
from rankwatch.daemon.sources.peers.channels import Channels
from rankwatch.daemon.sources.relay.definitions import (
    path_of,
    short,
    signature_of,
)
from rankwatch.daemon.sources.validation import Malformed, require, require_ranks, within
from rankwatch.diagnosis.model.calls import CallHistory, CallPath, PathUse
from rankwatch.diagnosis.model.divergences import MAX_DIVERGENCES
from rankwatch.diagnosis.model.history import MAX_PATHS
from rankwatch.diagnosis.model.snapshot import (
    Channel,
    CheckpointFailure,
    Divergence,
    Job,
    Operation,
    Rank,
    State,
    Track,
)
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_OPERATIONS_PER_TRACK = 128


class DetailReader:
    """For one summary. `offset` turns the host's clock into the lead's."""

    def __init__(
        self, job: Job, known: Channels, ids: Sequence[Channel], summary: peer.Summary, offset: float
    ) -> None:
        self._known, self._ids, self._offset = known, ids, offset
        self._world_size = job.world_size
        for each in summary.signatures:
            require_ranks(each.members, job.world_size, "a signature")
        self._paths = {each.id: path_of(each) for each in summary.paths}
        # A host of an earlier release has no name for some ops, which must not pass for a mismatch.
        self._signatures = {
            each.id: signature_of(each, self._paths) for each in summary.signatures if each.op
        }

    def read(self, rank: Rank, detail: peer.RankDetail) -> None:
        within(len(detail.tracks) + len(detail.idle_channels), MAX_LANES_PER_RANK, "tracks of one rank")
        forget_tracks(rank)
        for name, value in codec.RANK.decode(detail, self._offset).items():
            setattr(rank, name, value)
        rank.checkpoint_failure = None
        if detail.checkpoint_failure.HasField("exception"):
            fields = codec.CHECKPOINT_FAILURE.decode(detail.checkpoint_failure, self._offset)
            at = codec.leads_time(detail.checkpoint_failed_at, self._offset)
            rank.checkpoint_failure = CheckpointFailure(at=at, **fields)
        batches: dict[float, Operation] = {}
        for track in detail.tracks:
            self._track(rank, track, batches)
        for number, sequence in zip(detail.idle_channels, detail.idle_sequences, strict=False):
            channel = self._channel(rank, number)
            idle = channel.tracks[rank.number] = Track(rank, channel)
            idle.started = idle.finished = sequence
            channel.finished = max(channel.finished, sequence)
            rank.tracks.append(idle)

    def read_history(self, told: peer.CallHistory) -> None:
        require(told.channel < len(self._ids), "a history names an undefined channel")
        rows = zip(told.paths[: 2 * MAX_PATHS], told.counts, told.firsts, told.lasts, strict=False)
        uses = {self._paths.get(path, CallPath()): PathUse(*use) for path, *use in rows}
        self._ids[told.channel].histories[told.rank] = CallHistory(told.first, told.before, uses)

    def _channel(self, rank: Rank, number: int) -> Channel:
        if number < len(self._ids):
            channel = self._ids[number]
            if rank.number not in channel.tracks and self._known.is_member(channel, rank.number):
                return channel
        raise Malformed("a track names a channel that is undefined, not its rank's, or named twice")

    def _track(self, rank: Rank, told: peer.TrackDetail, batches: dict[float, Operation]) -> None:
        channel = self._channel(rank, told.channel)
        within(len(told.operations), MAX_OPERATIONS_PER_TRACK, "operations in a track")
        track = channel.tracks[rank.number] = Track(rank, channel, **codec.TRACK.decode(told, self._offset))
        rank.tracks.append(track)
        channel.finished = max(channel.finished, track.finished)
        for each in told.operations:
            fields = codec.OPERATION.decode(each, self._offset)
            operation = Operation(track, signature=self._signatures.get(each.signature), **fields)
            track.recent[each.sequence] = operation
            if operation.failure and each.first_failure:
                rank.failed = operation
            if operation.state is State.PENDING:
                track.pending[each.sequence] = operation
            if each.HasField("batch_at"):
                operation.batch = batches.setdefault(each.batch_at, operation)
        if told.partings:
            channel.divergences = list(map(self._divergence, told.partings[:MAX_DIVERGENCES]))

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
