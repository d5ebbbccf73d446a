"""Turns the messages that several sources share into the model. Their text is not trusted."""

from __future__ import annotations

from collections.abc import Mapping

from rankwatch.common import limits
from rankwatch.common.failures import FailureCode
from rankwatch.common.text import printable
from rankwatch.daemon.sources.validation import require
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN, CallPath, Signature
from rankwatch.diagnosis.model.snapshot import Failure, Frame, Joint, Placement, RaisedException
from rankwatch.proto.hardware import HardwareKind
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1 import process_pb2 as process

OP_NAMES: dict[int, str] = {number: name.removeprefix("OP_").lower() for name, number in ingest.Op.items()}
KINDS_BY_NAME = {kind.value: kind for kind in HardwareKind}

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


def signature_of(message: ingest.Signature, paths: Mapping[int, CallPath]) -> Signature:
    return Signature(
        op=OP_NAMES.get(message.op, "unspecified"),
        dtype=short(message.dtype),
        element_size=message.element_size,
        elements=message.elements,
        parts=tuple(message.parts),
        root=message.root if message.HasField("root") else None,
        reduce_op=short(message.reduce_op),
        send_splits=tuple(message.send_splits),
        receive_splits=tuple(message.receive_splits),
        members=tuple(message.members),
        device=short(message.device),
        thread=short(message.thread),
        flow=BACKGROUND if message.background else MAIN,
        call_site=short(message.call_site),
        caller=short(message.caller),
        path=paths.get(message.path) or CallPath(),
        checkpoint_phase=short(message.checkpoint_phase),
        needs_all_ranks=message.needs_all_ranks,
        captured=message.captured,
    )


def raised_exception(told: process.RaisedException) -> RaisedException:
    frames = tuple(
        Frame(short(f.file), short(f.short_file), f.line, short(f.function), short(f.source), f.library)
        for f in told.frames[: limits.MAX_TRACEBACK_FRAMES]
    )
    return RaisedException(
        short(told.type), printable(told.text, limits.MAX_TEXT_CHARS), short(told.call_site), frames
    )
