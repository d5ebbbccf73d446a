"""Turns the messages that several sources share into the model. Their text is not trusted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from rankwatch.common import limits
from rankwatch.common.failures import FailureCode
from rankwatch.common.text import printable
from rankwatch.daemon.sources.validation import require
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN, CallPath, Signature
from rankwatch.diagnosis.model.snapshot import Failure, Frame, Joint, Placement, RaisedException
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1 import process_pb2 as process

OP_NAMES: dict[int, str] = {number: name.removeprefix("OP_").lower() for name, number in ingest.Op.items()}

_NO_PATH = CallPath()
_FAILURE_CODES = {int(code): code for code in FailureCode}


def short(text: str) -> str:
    return printable(text, limits.MAX_NAME_CHARS)


def failure_code(number: int) -> FailureCode | None:
    return _FAILURE_CODES.get(number)


def failure_of(message: ingest.Failure) -> Failure:
    return Failure(
        failure_code(message.code) or FailureCode.OTHER, printable(message.text, limits.MAX_TEXT_CHARS)
    )


def placement_from(told: process.Placement) -> Placement:
    texts = told.device, told.gpu_uuid, told.pod, told.slurm_job, told.gpu_name
    return Placement(short(told.host), told.pid, *map(short, texts))


def joint_from(group: ingest.Group | peer.ChannelDefinition) -> Joint | None:
    if not group.HasField("joint"):
        return None
    joint = group.joint
    require(joint.place < joint.size <= limits.MAX_WORLD_SIZE, "a rank's place lies outside its joint group")
    return Joint(short(joint.key), joint.place, joint.size)


def path_of(message: ingest.CallPath) -> CallPath:
    own, installed = (
        tuple(map(short, each[: limits.MAX_PATH_FRAMES])) for each in (message.own, message.installed)
    )
    return CallPath(own, installed)


def _reader_of(default: object) -> Callable[[Any], Any]:
    """For text, a number, or a list of numbers."""
    return (
        short if isinstance(default, str) else type(default) if isinstance(default, (int, float)) else tuple
    )


# Each of these goes to the model's field of its own name.
_SIGNATURE_FIELDS = {
    field: (sys.intern(field.name), _reader_of(getattr(ingest.Signature(), field.name)))
    for field in ingest.Signature.DESCRIPTOR.fields
    if field.name not in ("id", "op", "background", "path")
}


def signature_of(message: ingest.Signature, paths: Mapping[int, CallPath]) -> Signature:
    facts = {}
    for field, value in message.ListFields():
        if known := _SIGNATURE_FIELDS.get(field):
            facts[known[0]] = known[1](value)
    op, flow = OP_NAMES.get(message.op, "unspecified"), BACKGROUND if message.background else MAIN
    return Signature(op, flow=flow, path=paths.get(message.path) or _NO_PATH, **facts)


def frame_of(told: process.Frame) -> Frame:
    file, short_file, function, source = map(short, (told.file, told.short_file, told.function, told.source))
    return Frame(file, short_file, told.line, function, source, told.library)


def raised_exception(told: process.RaisedException) -> RaisedException:
    frames = tuple(map(frame_of, told.frames[: limits.MAX_TRACEBACK_FRAMES]))
    return RaisedException(
        short(told.type), printable(told.text, limits.MAX_TEXT_CHARS), short(told.call_site), frames
    )
