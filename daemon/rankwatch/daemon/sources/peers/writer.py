"""Chooses which of a host's tracks and operations go into a summary, and writes them with `codec`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from rankwatch.daemon.sources.peers import codec
from rankwatch.diagnosis.model.calls import BACKGROUND, CallHistory, CallPath, Signature
from rankwatch.diagnosis.model.history import history_before
from rankwatch.diagnosis.model.snapshot import Channel, Operation, Rank, Track
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

# For each track. Members wait in their oldest pending operations, which lie close together.
PENDING_SENT = 4
RECENT_SENT = 2
FOCUS_CONTEXT = 5
MAX_BATCH_SENT = 64

OP_NUMBERS = {name.removeprefix("OP_").lower(): number for name, number in ingest.Op.items()}


class DetailWriter:
    def __init__(
        self, summary: peer.Summary, ids: Mapping[Channel, int], focuses: Mapping[Channel, int], brief: bool
    ) -> None:
        self._summary = summary
        self._ids = ids
        self._focuses = focuses
        self._recent = 0 if brief else RECENT_SENT
        self._signatures: dict[Signature, int] = {}
        self._paths: dict[CallPath, int] = {}

    def add(self, rank: Rank) -> None:
        detail = self._summary.details.add(rank=rank.number, **codec.RANK.encode(rank))
        if failure := rank.checkpoint_failure:
            detail.checkpoint_failed_at = failure.at
            detail.checkpoint_failure.CopyFrom(
                ingest.CheckpointStep(**codec.CHECKPOINT_FAILURE.encode(failure))
            )
        for track in rank.tracks:
            if not self._recent and _is_idle(track) and track.channel not in self._focuses:
                detail.idle_channels.append(self._ids[track.channel])
                detail.idle_sequences.append(track.finished)
            else:
                self._add_track(detail, track)

    def add_history(self, track: Track, before: int) -> None:
        """An empty one where it is not known, since the lead waits for an answer."""
        history = history_before(track, before) or CallHistory(before, before)
        message = self._summary.histories.add(
            rank=track.rank.number, channel=self._ids[track.channel], first=history.first, before=before
        )
        for path, use in history.uses.items():
            message.paths.append(self._path_id(path))
            message.counts.append(use.calls)
            message.firsts.append(use.first)
            message.lasts.append(use.last)

    def _path_id(self, path: CallPath) -> int:
        if path not in self._paths:
            self._paths[path] = len(self._paths) + 1
            self._summary.paths.add(id=self._paths[path], own=path.own, installed=path.installed)
        return self._paths[path]

    def _add_track(self, detail: peer.RankDetail, track: Track) -> None:
        message = detail.tracks.add(channel=self._ids[track.channel], **codec.TRACK.encode(track))
        for operation in self._chosen(track):
            self._add_operation(message, operation)
        if track is next(iter(track.channel.tracks.values())):
            for divergence in track.channel.divergences:
                pairs = [(n, value) for value, ranks in divergence.ranks_by_value.items() for n in ranks]
                ranks, values = zip(*pairs, strict=True)
                message.partings.add(
                    kind=divergence.kind, sequence=divergence.sequence, ranks=ranks, values=values
                )

    def _chosen(self, track: Track) -> list[Operation]:
        chosen = list(itertools.islice(track.pending.values(), PENDING_SENT))
        first, failed = chosen[0] if chosen else None, track.rank.failed
        held = (
            op
            for op in track.pending.values()
            if op.blocking or (op.batch and first and op.batch is first.batch)
        )
        chosen += itertools.islice(held, MAX_BATCH_SENT)
        # Where its GPU is, among operations whose ends may not show.
        chosen += itertools.islice((op for op in track.pending.values() if op.reached is False), 1)
        chosen += itertools.islice((op for op in reversed(track.pending.values()) if op.reached), 1)
        if failed and failed.track is track:
            chosen.append(failed)
        before = first.sequence if first else track.started + 1
        wanted = list(range(before - self._recent, before))
        if (focus := self._focuses.get(track.channel)) is not None:
            wanted += range(focus - FOCUS_CONTEXT, focus + 1)
        if track.last_end_unobserved or track.first_not_started_everywhere:
            wanted.append(track.channel.started_everywhere + 1)
        chosen += filter(None, map(track.operation, wanted))
        return sorted(set(chosen), key=lambda operation: operation.sequence)

    def _add_operation(self, track: peer.TrackDetail, operation: Operation) -> None:
        track.operations.add(
            signature=self._signature_id(operation.signature) if operation.signature else 0,
            first_failure=operation is operation.track.rank.failed,
            batch_at=operation.batch.started_at if operation.batch else None,
            **codec.OPERATION.encode(operation),
        )

    def _signature_id(self, signature: Signature) -> int:
        if signature not in self._signatures:
            number = self._signatures[signature] = len(self._signatures) + 1
            fields = {name: getattr(signature, name) for name in _COPIED}
            background = signature.flow == BACKGROUND
            self._summary.signatures.add(
                id=number,
                op=OP_NUMBERS[signature.op],
                background=background,
                path=self._path_id(signature.path),
                **fields,
            )
        return self._signatures[signature]


_COPIED = [
    field.name
    for field in dataclasses.fields(Signature)
    if field.init and field.name not in ("op", "flow", "path")
]


def _is_idle(track: Track) -> bool:
    unusual = track.pending or track.has_unknown_pending or track.last_end_unobserved or track.rank.failed
    plain = track.counted and track.base_is_exact and track.closed_at is None
    return plain and not unusual and track.finished == track.reached
