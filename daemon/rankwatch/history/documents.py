"""Messages as JSON documents, for the HTTP API, `--json`, the incident store and report files."""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from rankwatch.common.text import printable
from rankwatch.proto.v1.query_pb2 import Incident

Document = dict[str, Any]
_Message = TypeVar("_Message", bound=Message)


def to_document(message: Message) -> Document:
    """Unlike protobuf's own JSON, this keeps empty lists and zeros, and 64-bit numbers stay numbers."""
    document: Document = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            document[field.name] = None
        else:
            document[field.name] = _plain(value)
    return document


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return to_document(value)
    return value if isinstance(value, str | int | float) else [_plain(item) for item in value]


def incident_from_document(document: object) -> Incident:
    """Raises ValueError for a document that is no incident. Fields of later releases are skipped."""
    if not isinstance(document, dict) or not document.get("id") or not document.get("kind"):
        raise ValueError("an incident needs an id and a kind")
    return from_document(document, Incident())


def from_document(document: Any, empty: _Message) -> _Message:
    """Raises ValueError."""
    try:
        return json_format.ParseDict(document, empty, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error)) from error


def make_printable(message: Message, limit: int) -> None:
    """Make every text in a message from outside safe for a terminal or a log, and at most this long."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, printable(value, limit))
        elif isinstance(value, Message):
            make_printable(value, limit)
        elif field.type == field.TYPE_STRING:
            value[:] = [printable(item, limit) for item in value]
        elif field.type == field.TYPE_MESSAGE:
            for item in value:
                make_printable(item, limit)
