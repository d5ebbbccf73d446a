"""Writes a host's channels and ranks into a summary. `detail_reader` is its inverse."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from rankwatch.daemon.model.snapshot import (
    BACKGROUND,
    Channel,
    ChannelKind,
    Departure,
    Operation,
    Rank,
    Signature,
    State,
    Track,
)
from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

# For each track. Members wait in their oldest pending operations, which lie close together.
PENDING_SENT = 4
RECENT_SENT = 2
FOCUS_CONTEXT = 5
MAX_BATCH_SENT = 64

STATES = {
    State.PENDING: ingest.EVENT_KIND_PENDING,
    State.FINISHED: ingest.EVENT_KIND_END,
    State.FAILED: ingest.EVENT_KIND_FAILED,
    State.UNOBSERVED: ingest.EVENT_KIND_UNOBSERVED,
}
OP_NUMBERS = {name.removeprefix("OP_").lower(): number for name, number in ingest.Op.items()}


def define_channel(number: int, channel: Channel) -> peer.ChannelDefinition:
    message = peer.ChannelDefinition(
        id=number, kind=channel.kind.value, backend=channel.backend, tag=channel.tag, variant=channel.variant
    )
    if group := channel.group:
        message.group, message.description, message.incarnation = (
            group.name,
            group.description,
            group.incarnation,
        )
        message.member_runs.extend(itertools.chain.from_iterable(layout.pack_ranks(group.members)))
        message.timeout_seconds = group.timeout or 0
    if channel.kind is ChannelKind.PAIR:
        message.pair.extend(channel.members)
    return message


class DetailWriter:
    def __init__(
        self, summary: peer.Summary, ids: Mapping[Channel, int], focuses: Mapping[Channel, int], terse: bool
    ) -> None:
        self._summary = summary
        self._ids = ids
        self._focuses = focuses
        self._recent = 0 if terse else RECENT_SENT
        self._signatures: dict[Signature, int] = {}

    def add(self, rank: Rank) -> None:
        detail = self._summary.details.add(
            rank=rank.number,
            watched=rank.watched,
            stopped=rank.stopped,
            relay_lost=rank.relay_lost,
            active_at=rank.active_at,
            overtaken_before=rank.overtaken_before,
            recovered=rank.recovered,
            stop_signal_at=rank.stop_signal_at,
            blind_spots=rank.blind_spots,
            departure=_departure(rank.departure),
            gpus=[{"device": device, "uuid": uuid} for device, uuid in rank.exclusive_gpus.items()],
        )
        for thread, each in rank.checkpoints.items():
            fields = {name: value for name, value in dataclasses.asdict(each).items() if name != "since"}
            detail.checkpoints.add(thread=thread, **fields)
        if failure := rank.checkpoint_failure:
            detail.checkpoint_failed_at = failure.at
            told = {"failed_in": failure.phase, "exception": dataclasses.asdict(failure.exception)}
            detail.checkpoint_failure.CopyFrom(ingest.CheckpointStep(operation=failure.operation, **told))  # type: ignore[arg-type]
        for track in rank.tracks:
            if not self._recent and _is_idle(track) and track.channel not in self._focuses:
                detail.idle_channels.append(self._ids[track.channel])
                detail.idle_sequences.append(track.finished)
            else:
                self._add_track(detail, track)

    def _add_track(self, detail: peer.RankDetail, track: Track) -> None:
        message = detail.tracks.add(
            channel=self._ids[track.channel],
            base=track.base,
            base_is_inexact=not track.base_is_exact,
            uncounted=not track.counted,
            started=track.started,
            counter_started=track.counter_started,
            finished=track.finished,
            has_unknown_pending=track.has_unknown_pending,
            last_end_unobserved=track.last_end_unobserved,
            closed_at=track.closed_at,
        )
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
        flags = layout.RACED * operation.raced | layout.BLOCKING * operation.blocking
        message = track.operations.add(
            sequence=operation.sequence,
            signature=self._signature_id(operation.signature) if operation.signature else 0,
            started_at=operation.started_at,
            step=operation.step,
            state=STATES[operation.state],
            flags=flags | layout.POSTED * operation.posted | layout.END_HIDDEN * operation.end_hidden,
            taken=operation.taken,
            ended_at=operation.ended_at,
            waited_at=operation.waited_at,
            backend_sequence=operation.backend_sequence,
            first_failure=operation is operation.track.rank.failed,
            batch_at=operation.batch.started_at if operation.batch else None,
        )
        if failure := operation.failure:
            message.failure.code, message.failure.text = int(failure.code), failure.text  # type: ignore[assignment]

    def _signature_id(self, signature: Signature) -> int:
        if signature not in self._signatures:
            number = self._signatures[signature] = len(self._signatures) + 1
            fields = {name: getattr(signature, name) for name in _COPIED}
            background = signature.flow == BACKGROUND
            self._summary.signatures.add(
                id=number, op=OP_NUMBERS[signature.op], background=background, **fields
            )
        return self._signatures[signature]


_COPIED = [
    field.name for field in dataclasses.fields(Signature) if field.init and field.name not in ("op", "flow")
]


def _is_idle(track: Track) -> bool:
    unusual = track.pending or track.has_unknown_pending or track.last_end_unobserved or track.rank.failed
    plain = track.counted and track.base_is_exact and track.closed_at is None
    return plain and not unusual and track.finished == track.reached


def _departure(departure: Departure | None) -> peer.DepartureDetail | None:
    if departure is None:
        return None
    fields = dataclasses.asdict(departure)
    fields["code"] = int(departure.code or 0)
    return peer.DepartureDetail(**fields)
