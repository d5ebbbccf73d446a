"""A connection between sidecars: each side's greeting, and then messages that each follow their length.

It is not gRPC, which takes 90 KiB for a connection with TLS, when a lead may have 16,384 of them. The
greeting must never change, since it is how sidecars of different releases know to refuse each other.
"""

from __future__ import annotations

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from rankwatch.common.text import printable
from rankwatch.daemon.sources.validation import Malformed, require
from rankwatch.proto.release import RELEASE

LENGTH_BYTES = 4
_NAME = b"rankwatch "
GREETING = (_NAME + RELEASE.encode()).ljust(64)[:64]
# Peers spoke gRPC up to release 0.2. Its TLS insists on this name, so without it they could be told nothing.
GRPC_PROTOCOL = "h2"

_Message = TypeVar("_Message", bound=Message)


def release_in(greeting: bytes) -> str:
    require(greeting.startswith(_NAME), "the other end is no rankwatch sidecar")
    return printable(greeting[len(_NAME) :].decode("latin-1").strip(), 32)


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(LENGTH_BYTES, "big") + data


def parsed(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Malformed(f"a message is no {kind.__name__}") from None
