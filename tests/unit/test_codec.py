"""Every field of the model reaches the lead, or is listed here with the reason why it need not."""

import dataclasses
import enum
import itertools
import types
import typing

import pytest

from rankwatch.daemon.sources.peers import codec
from rankwatch.daemon.sources.peers.channels import Channels, define_channel
from rankwatch.daemon.sources.peers.reader import DetailReader
from rankwatch.daemon.sources.peers.writer import DetailWriter
from rankwatch.daemon.sources.relay.definitions import placement_from
from rankwatch.diagnosis.model import snapshot as model
from rankwatch.diagnosis.model.calls import BACKGROUND, CallPath
from rankwatch.proto.v1.peer_pb2 import Summary

NOT_IN_DETAILS = {
    model.Rank: {
        "placement": "sent when it changes, which has a test of its own",
        "hardware": "likewise",
        "measurement_gaps": "likewise",
        "heard_until": "in every summary",
        "polled_at": "in every summary",
        "joined_at": "when the lead first heard of it",
        "steps": "the job's come with each host's progress",
    },
    model.Track: {"blocks": "sent as single operations", "position_unknown": "only dumps have it"},
    model.Checkpoint: {"since": "only the host's metrics use it"},
    model.Channel: dict.fromkeys(
        [
            "aligned",
            "finished",
            "agreed",
            "disagreed_since",
            "disagreed_at",
            "step_offsets",
            "partly_forgotten",
        ],
        "the lead works it out for the whole job",
    )
    | dict.fromkeys(["confirmed", "started_everywhere"], "the host's record of the lead's orders")
    | {"sample": "the lead chooses it"}
    | {"histories": "sent on request, which test_parting.py tries"},
}
WORLD_SIZE, OFFSET = 1_000, 0.5


class Filler:
    """Gives each field that is not named a value of its type, other than its default."""

    def __init__(self):
        self._numbers = itertools.count(2)

    def make(self, kind, /, **given):
        hints, fields = typing.get_type_hints(kind), dataclasses.fields(kind)
        wanted = (f for f in fields if f.init and f.name not in {*given, *NOT_IN_DETAILS.get(kind, ())})
        return kind(
            **{field.name: self._value(hints[field.name], field.default) for field in wanted}, **given
        )

    def _value(self, hint, default=None):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is types.UnionType:
            return self._value(arguments[0])
        if origin in (list, tuple):
            return origin(self._value(arguments[0]) for _ in range(2))
        if origin is dict:
            return {self._value(arguments[0]): self._value(arguments[1])}
        if hint is CallPath:
            return CallPath(self._value(tuple[str, ...]), self._value(tuple[str, ...]))
        if dataclasses.is_dataclass(hint):
            return self.make(hint, **({"since": 0} if hint is model.Checkpoint else {}))
        if issubclass(hint, enum.Enum):
            return list(hint)[-2]
        return default is not True if hint is bool else hint(next(self._numbers))


def host_rank():
    fill = Filler().make
    group = fill(model.Group, members=(0, 1, 5))
    channel = fill(
        model.Channel, kind=model.ChannelKind.COLLECTIVE, group=group, members=group.members, tracks={}
    )
    rank = fill(model.Rank, number=1, tracks=[], failed=None)
    track = fill(model.Track, rank=rank, channel=channel, pending={}, recent={})
    signature = fill(model.Signature, op="broadcast", flow=BACKGROUND)
    rank.failed = fill(model.Operation, track=track, signature=signature, batch=None)
    pending = fill(
        model.Operation, track=track, signature=signature, batch=None, state=model.State.PENDING, failure=None
    )
    pending.batch, track.pending = pending, {pending.sequence: pending}
    track.recent = {each.sequence: each for each in (rank.failed, pending)}
    rank.tracks, channel.tracks = [track], {1: track}
    return rank


def at_the_lead(rank):
    summary, channel, job = Summary(), rank.tracks[0].channel, model.Job(WORLD_SIZE, 1.0)
    summary.channels.append(define_channel(0, channel))
    DetailWriter(summary, {channel: 0}, {}, brief=False).add(rank)
    summary, channels, copy = Summary.FromString(summary.SerializeToString()), Channels(job), model.Rank(1)
    ids = [channels.define(summary.channels[0], "host")]
    DetailReader(job, channels, ids, summary, OFFSET).read(copy, summary.details[0])
    return copy


def lost_fields(sent, received, path="rank", seen=None):
    seen = set() if seen is None else seen
    if dataclasses.is_dataclass(sent) and type(received) is type(sent):
        if id(sent) not in seen:
            seen.add(id(sent))
            for field in dataclasses.fields(sent):
                if field.name not in NOT_IN_DETAILS.get(type(sent), ()):
                    pair = getattr(sent, field.name), getattr(received, field.name)
                    yield from lost_fields(*pair, f"{path}.{field.name}", seen)
    elif isinstance(sent, dict | list) and len(sent) == len(received):
        for key in sent if isinstance(sent, dict) else range(len(sent)):
            yield from lost_fields(sent[key], received[key], path, seen)
    elif path.endswith("suspensions") and isinstance(sent, tuple):
        yield from lost_fields(list(sent), list(received), path, seen)
    elif received != (
        sent + OFFSET if isinstance(sent, float) and not path.endswith(("timeout", "pause")) else sent
    ):
        yield path


def test_every_field_survives_the_round_trip():
    rank = host_rank()
    assert list(lost_fields(rank, at_the_lead(rank))) == []


def test_a_field_that_the_codec_forgets_is_noticed(monkeypatch):
    monkeypatch.setattr(codec.TRACK, "_fields", codec.TRACK._fields[:-1])
    rank = host_rank()
    assert list(lost_fields(rank, at_the_lead(rank))) == ["rank.tracks.closed_at"]


def test_a_placement_survives():
    placement = Filler().make(model.Placement)
    assert placement_from(Summary().placements.add(**dataclasses.asdict(placement))) == placement


def test_a_hardware_event_survives():
    event = Filler().make(model.HardwareEvent)
    told = Summary().hardware.add(events=[codec.HARDWARE.encode(event), {"kind": "of a later release"}])
    assert list(lost_fields([event], codec.hardware_events(told, OFFSET))) == []


@pytest.mark.parametrize("kind", NOT_IN_DETAILS)
def test_the_exceptions_are_fields(kind):
    assert NOT_IN_DETAILS[kind].keys() <= {field.name for field in dataclasses.fields(kind)}
