"""Which fields of the model cross between hosts, and how. Nothing that a peer sends is trusted.

A new fact needs a field in the model, one in peer.proto, and a line here.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from rankwatch.common.limits import MAX_HARDWARE_EVENTS
from rankwatch.daemon.sources.relay.checkpoints import MAX_CHECKPOINTS_AT_ONCE
from rankwatch.daemon.sources.relay.definitions import (
    MAX_DEVICES_PER_RANK,
    failure_code,
    failure_of,
    placement_from,
    short,
)
from rankwatch.daemon.sources.relay.departures import raised_exception
from rankwatch.daemon.sources.relay.feed import MAX_BLIND_SPOTS
from rankwatch.daemon.sources.relay.hardware import KINDS_BY_NAME
from rankwatch.daemon.sources.relay.progress import decode_intervals, encode_intervals
from rankwatch.daemon.sources.relay.runs import MAX_RIVALS
from rankwatch.daemon.sources.validation import Malformed, require, within
from rankwatch.diagnosis.model.hardware import HardwareEvent
from rankwatch.diagnosis.model.pace import Expectation
from rankwatch.diagnosis.model.snapshot import Checkpoint, Departure, State
from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer


class Field(NamedTuple):
    """None, on either side, is not encoded or decoded: it is a field that is not set."""

    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any, float], Any] | None = None  # also gets what turns the host's clock into the lead's
    wire_name: str = ""  # by default the model's


class Codec:
    def __init__(self, message_type: type[Message], **fields: Field) -> None:
        self._fields = [(name, field.wire_name or name, field.encode) for name, field in fields.items()]
        self._decoders: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
        self._defaults: dict[str, Any] = {}
        self._repeated: list[tuple[str, str, Any]] = []
        empty = message_type()
        for name, (_, decode, wire_name) in fields.items():
            wire = message_type.DESCRIPTOR.fields_by_name[wire_name or name]
            default = None if wire.has_presence else getattr(empty, wire.name)
            if isinstance(default, Sequence) and not isinstance(default, str):
                self._repeated.append((name, wire.name, decode))
            else:
                self._decoders[wire].append((name, decode))
                self._defaults[name] = decode(default, 0.0) if decode and default is not None else default

    def encode(self, source: object) -> dict[str, Any]:
        """The message's fields. Those that share one are bits of it."""
        encoded: dict[str, Any] = {}
        for name, wire_name, encode in self._fields:
            if (value := getattr(source, name)) is not None:
                value = encode(value) if encode else value
                encoded[wire_name] = encoded[wire_name] | value if wire_name in encoded else value
        return encoded

    def decode(self, message: Message, offset: float) -> dict[str, Any]:
        """The model's fields. Most have their defaults, which are not looked at."""
        decoded, decoders = self._defaults.copy(), self._decoders
        for wire, value in message.ListFields():
            for name, decode in decoders.get(wire, ()):
                decoded[name] = decode(value, offset) if decode else value
        for name, wire_name, decode in self._repeated:
            decoded[name] = decode(getattr(message, wire_name), offset)
        return decoded


def leads_time(time: float, offset: float) -> float:
    if time != time:
        raise Malformed("a time is not a number")
    return time + offset


def _times_of_flows(times: Sequence[float], offset: float) -> list[float]:
    require(len(times) == 2, "a rank needs times for two flows")
    return [leads_time(times[0], offset), leads_time(times[1], offset)]


def _negated(wire_name: str) -> Field:
    return Field(lambda value: not value, lambda value, _: not value, wire_name)


def _flag(bit: int) -> Field:
    return Field(lambda value: bit * value, lambda flags, _: bool(flags & bit), "flags")


_AS_IT_IS = Field()
_TEXT = Field(decode=lambda text, _: short(text))
_TIME = Field(decode=leads_time)
_EXCEPTION = Field(dataclasses.asdict, lambda message, _: raised_exception(message))
_WIRE_STATES = {
    State.PENDING: ingest.EVENT_KIND_PENDING,
    State.FINISHED: ingest.EVENT_KIND_END,
    State.FAILED: ingest.EVENT_KIND_FAILED,
    State.UNOBSERVED: ingest.EVENT_KIND_UNOBSERVED,
}
_STATES = {number: state for state, number in _WIRE_STATES.items()}

_DEPARTURE = Codec(
    peer.DepartureDetail,
    left_at=_TIME,
    destroyed=_AS_IT_IS,
    raised=_AS_IT_IS,
    exited_at=_TIME,
    ended_at=_TIME,
    exception=_EXCEPTION,
    code=Field(int, lambda number, _: failure_code(number)),
    exit_status=_AS_IT_IS,
    oom_kills=_AS_IT_IS,
    with_relay=_AS_IT_IS,
    container=_AS_IT_IS,
    resident_bytes=_AS_IT_IS,
    cgroup_bytes=_AS_IT_IS,
    cgroup_limit_bytes=_AS_IT_IS,
)
_CHECKPOINT = Codec(
    ingest.CheckpointStep,
    operation=_TEXT,
    phase=_TEXT,
    planner=_TEXT,
    planned_items=_AS_IT_IS,
    planned_bytes=_AS_IT_IS,
)
CHECKPOINT_FAILURE = Codec(
    ingest.CheckpointStep, operation=_TEXT, phase=_TEXT._replace(wire_name="failed_in"), exception=_EXCEPTION
)
_EXPECTATION = Codec(peer.ExpectationDetail, label=_TEXT, since=_TIME, limit_at=_TIME, ended_at=_TIME)
RANK = Codec(
    peer.RankDetail,
    watched=_AS_IT_IS,
    stopped=_AS_IT_IS,
    suspensions=Field(encode_intervals, decode_intervals),
    relay_lost=_AS_IT_IS,
    active_at=Field(decode=_times_of_flows),
    overtaken_before=Field(decode=_times_of_flows),
    recovered=_AS_IT_IS,
    stop_signal_at=_TIME,
    survived_signal_at=_TIME,
    worked_at=_TIME,
    longest_pause=Field(decode=lambda seconds, _: seconds if seconds > 0 else 0.0),
    peers_starting_at=_TIME,
    rivals=Field(
        lambda rivals: list(map(dataclasses.asdict, rivals)),
        lambda told, _: list(map(placement_from, told[:MAX_RIVALS])),
    ),
    blind_spots=Field(decode=lambda texts, _: list(map(short, texts[:MAX_BLIND_SPOTS]))),
    departure=Field(
        _DEPARTURE.encode, lambda message, offset: Departure(**_DEPARTURE.decode(message, offset))
    ),
    expectation=Field(
        _EXPECTATION.encode, lambda message, offset: Expectation(**_EXPECTATION.decode(message, offset))
    ),
    checkpoints=Field(
        lambda by_thread: [
            {"thread": thread, **_CHECKPOINT.encode(each)} for thread, each in by_thread.items()
        ],
        lambda steps, offset: {
            short(step.thread): Checkpoint(since=0, **_CHECKPOINT.decode(step, offset))
            for step in steps[:MAX_CHECKPOINTS_AT_ONCE]
        },
    ),
    exclusive_gpus=Field(
        lambda uuids: [{"device": device, "uuid": uuid} for device, uuid in uuids.items()],
        lambda gpus, _: {short(gpu.device): short(gpu.uuid) for gpu in gpus[:MAX_DEVICES_PER_RANK]},
        "gpus",
    ),
)
TRACK = Codec(
    peer.TrackDetail,
    base=_AS_IT_IS,
    base_is_exact=_negated("base_is_inexact"),
    counted=_negated("uncounted"),
    started=_AS_IT_IS,
    counter_started=_AS_IT_IS,
    finished=_AS_IT_IS,
    has_unknown_pending=_AS_IT_IS,
    last_end_unobserved=_AS_IT_IS,
    closed_at=_TIME,
)
OPERATION = Codec(
    peer.OperationDetail,
    sequence=_AS_IT_IS,
    started_at=_TIME,
    step=_AS_IT_IS,
    state=Field(_WIRE_STATES.get, lambda number, _: _STATES.get(number, State.UNOBSERVED)),
    taken=_AS_IT_IS,
    ended_at=_TIME,
    waited_at=_TIME,
    reached=_AS_IT_IS,
    reached_at=_TIME,
    backend_sequence=_AS_IT_IS,
    failure=Field(
        lambda each: {"code": int(each.code), "text": each.text}, lambda message, _: failure_of(message)
    ),
    raced=_flag(layout.RACED),
    blocking=_flag(layout.BLOCKING),
    posted=_flag(layout.POSTED),
    end_hidden=_flag(layout.END_HIDDEN),
)
HARDWARE = Codec(
    peer.HardwareDetail,
    kind=Field(lambda kind: kind.value, lambda name, _: KINDS_BY_NAME.get(name)),
    device=_TEXT,
    began_at=_TIME,
    last_at=_TIME,
    ongoing=_AS_IT_IS,
    gpu_index=_AS_IT_IS,
    xid=_AS_IT_IS,
    detail=_TEXT,
    count=_AS_IT_IS,
    unused=_AS_IT_IS,
)


def hardware_events(told: peer.RankHardware, offset: float) -> list[HardwareEvent]:
    """Kinds of a later release are skipped."""
    within(len(told.events), MAX_HARDWARE_EVENTS, "hardware events of one rank")
    require(all(math.isfinite(e.began_at + e.last_at) for e in told.events), "an event's time is not finite")
    return [HardwareEvent(**HARDWARE.decode(e, offset)) for e in told.events if e.kind in KINDS_BY_NAME]
