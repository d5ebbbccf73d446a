"""Chooses which of a host's tracks and operations go into a summary, and writes them with `codec`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from rankwatch.daemon.sources.peers.codec import Codec
from rankwatch.diagnosis.model.calls import CallHistory, Signature
from rankwatch.diagnosis.model.history import history_before
from rankwatch.diagnosis.model.snapshot import Channel, Divergence, Operation, Rank, Track
from rankwatch.proto.v1 import peer_pb2 as peer

# For each track. Members wait in their oldest pending operations, which lie close together.
PENDING_SENT = 4
RECENT_SENT = 2
FOCUS_CONTEXT = 5
MAX_BATCH_SENT = 64

# What is left out of each is a link to another object, or is in summaries that have no details too.
_OF_HARDWARE = "hardware", "measurement_gaps"
_OF_EVERY_SUMMARY = "number", "placement", "joined_at", "heard_until", "polled_at"
RANK = Codec(Rank, without=("tracks", "failed", *_OF_HARDWARE, *_OF_EVERY_SUMMARY))
HARDWARE = Codec(Rank, only=_OF_HARDWARE)
TRACK = Codec(Track, without=("rank", "channel", "pending", "recent", "blocks"))
OPERATION = Codec(Operation, without=("track", "signature", "batch"))
SIGNATURE, HISTORY, DIVERGENCE = Codec(Signature), Codec(CallHistory), Codec(Divergence)


class DetailWriter:
    def __init__(
        self, summary: peer.Summary, ids: Mapping[Channel, int], focuses: Mapping[Channel, int]
    ) -> None:
        self._summary = summary
        self._ids = ids
        self._focuses = focuses
        self._signatures: dict[Signature, int] = {}

    def add(self, rank: Rank) -> None:
        detail = self._summary.details.add(rank=rank.number, fields=RANK.encode(rank))
        for track in rank.tracks:
            told = detail.tracks.add(channel=self._ids[track.channel], fields=TRACK.encode(track))
            for operation in self._chosen(track):
                told.operations.add(
                    fields=OPERATION.encode(operation),
                    signature=self._signature_id(operation.signature) if operation.signature else 0,
                    first_failure=operation is rank.failed,
                    batch_at=operation.batch.started_at if operation.batch else None,
                )
            if track is next(iter(track.channel.tracks.values())):
                told.divergences.extend(map(DIVERGENCE.encode, track.channel.divergences))

    def add_history(self, track: Track, before: int) -> None:
        """An empty one where it is not known, since the lead waits for an answer."""
        fields = HISTORY.encode(history_before(track, before) or CallHistory(before, before))
        self._summary.histories.add(rank=track.rank.number, channel=self._ids[track.channel], fields=fields)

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
        wanted = list(range(before - RECENT_SENT, before))
        if (focus := self._focuses.get(track.channel)) is not None:
            wanted += range(focus - FOCUS_CONTEXT, focus + 1)
        if track.last_end_unobserved or track.first_not_started_everywhere:
            wanted.append(track.channel.started_everywhere + 1)
        chosen += filter(None, map(track.operation, wanted))
        return sorted(set(chosen), key=lambda operation: operation.sequence)

    def _signature_id(self, signature: Signature) -> int:
        if signature not in self._signatures:
            self._summary.signatures.append(SIGNATURE.encode(signature))
            self._signatures[signature] = len(self._summary.signatures)
        return self._signatures[signature]
