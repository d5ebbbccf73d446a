"""Every field of the model reaches the lead, or is listed here with the reason why it need not."""

import dataclasses
import enum
import itertools
import math
import types
import typing

import pytest

from rankwatch.daemon.sources.decoding import placement_from
from rankwatch.daemon.sources.peers.channels import Channels, define_channel
from rankwatch.daemon.sources.peers.codec import MAX_ITEMS, TIME_WORDS, Codec
from rankwatch.daemon.sources.peers.reader import DetailReader, read_hardware
from rankwatch.daemon.sources.peers.writer import HARDWARE, DetailWriter
from rankwatch.daemon.sources.validation import Refusal
from rankwatch.diagnosis.model import snapshot as model
from rankwatch.diagnosis.model.activity import Interval
from rankwatch.diagnosis.model.calls import BACKGROUND
from rankwatch.proto.v1.peer_pb2 import Summary

NOT_IN_DETAILS = {
    model.Rank: {
        "placement": "sent when it changes, which has a test of its own",
        "hardware": "likewise",
        "measurement_gaps": "likewise",
        "heard_until": "in every summary",
        "polled_at": "in every summary",
        "joined_at": "when the lead first heard of it",
    },
    model.Track: {"blocks": "sent as single operations"},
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
    | {"sample": "the lead chooses it", "divergences": "test_parting.py tries them"}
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
        if hasattr(hint, "_fields"):
            return hint(*map(self._value, typing.get_type_hints(hint).values()))
        if dataclasses.is_dataclass(hint):
            return self.make(hint)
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
    DetailWriter(summary, {channel: 0}, {}).add(rank)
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
    elif isinstance(sent, dict | list | tuple) and len(sent) == len(received):
        is_interval = type(sent) is tuple and list(map(type, sent)) == [float, float]
        for key in sent if isinstance(sent, dict) else range(len(sent)):
            yield from lost_fields(sent[key], received[key], path + "_at" * is_interval, seen)
    elif received != (sent + OFFSET if isinstance(sent, float) and is_a_time(path) else sent):
        yield path


def is_a_time(path):
    return TIME_WORDS & set(path.rpartition(".")[2].split("_"))


def test_every_field_survives_the_round_trip():
    rank = host_rank()
    assert list(lost_fields(rank, at_the_lead(rank))) == []


@dataclasses.dataclass
class Span:
    state: model.State
    since: float
    seconds: float = 0.0


@dataclasses.dataclass
class NewFacts:
    spans: list[Span] = dataclasses.field(default_factory=list)
    gaps: tuple[Interval, ...] = ()
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    seen_at: list[float] = dataclasses.field(default_factory=lambda: [model.NEVER, model.NEVER])
    label: str | None = None
    is_new: bool = False


def test_new_facts_cross_with_their_times_on_the_leads_clock():
    codec, state = Codec(NewFacts), model.State.FAILED
    sent = NewFacts([Span(state, 1, 2.0)], ((3.0, math.inf),), {"a": 1}, [4.0, model.NEVER], "x", True)
    assert codec.decode(codec.encode(sent), 10.0) == NewFacts(
        [Span(state, 11.0, 2.0)], ((13.0, math.inf),), {"a": 1}, [14.0, model.NEVER], "x", True
    )


def test_long_text_and_long_lists_are_cut():
    codec, spans = Codec(NewFacts), [Span(model.State.FAILED, at) for at in range(2 * MAX_ITEMS)]
    received = codec.decode(codec.encode(NewFacts(spans, label="\x1b" + "x" * 9_999)))
    assert received.spans == spans[-MAX_ITEMS:]
    assert len(received.label) <= 200 and received.label.isprintable()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"unknown":1}',
        b'{"label":1}',
        b'{"is_new":"yes"}',
        b'{"seen_at":[1.0]}',
        b'{"seen_at":[NaN,1.0]}',
        b'{"gaps":[[1.0]]}',
        b'{"gaps":[' + b"[1.0,2.0]," * MAX_ITEMS + b"[1.0,2.0]]}",
        b'{"counts":[["a",' + b"9" * 30 + b"]]}",
        b'{"spans":[{"since":1.0}]}',
        b'{"spans":[{"since":1.0,"state":"__class__"}]}',
    ],
    ids=lambda data: str(data[:24]),
)
def test_what_does_not_fit_its_field_is_refused(data):
    with pytest.raises(Refusal):
        Codec(NewFacts).decode(data)


def test_a_placement_survives():
    placement = Filler().make(model.Placement)
    assert placement_from(Summary().placements.add(**dataclasses.asdict(placement))) == placement


def test_a_hardware_event_survives():
    sent, received = model.Rank(1, hardware=[Filler().make(model.HardwareEvent)]), model.Rank(1)
    read_hardware(received, HARDWARE.encode(sent), OFFSET)
    assert list(lost_fields(sent.hardware, received.hardware)) == []


@pytest.mark.parametrize("kind", NOT_IN_DETAILS)
def test_the_exceptions_are_fields(kind):
    assert NOT_IN_DETAILS[kind].keys() <= {field.name for field in dataclasses.fields(kind)}
