"""One rank's dump, checked and reduced to what the checks need. Nothing in a dump is trusted."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from rankwatch.proto import frames
from rankwatch.proto.limits import MAX_NAME_CHARS, MAX_WORLD_SIZE
from rankwatch.proto.text import printable

MAX_ENTRIES = 1_000_000
MAX_TENSORS = 4_096
MAX_DIMENSIONS = 64
MAX_FRAMES = 256

_T = TypeVar("_T")
_NAME = re.compile(r"(?:(\w+):)?(\w*)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?")
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}


class NotADump(ValueError):
    """Well-formed data of some other sort."""


@dataclass(slots=True)
class Entry:
    record: int
    group_id: int  # this rank's own number for the group
    group: str
    description: str
    backend: str
    name: str  # such as "_all_gather_base"
    peer: int | None  # within the group
    sequence: int  # of the group's collectives, also on a send or receive
    message_sequence: int
    op_id: int
    is_message: bool
    created_ns: int
    finished: bool
    timeout: float
    dtype: str
    elements_in: int
    elements_out: int
    thread: str
    sites: tuple[str, ...]


@dataclass(frozen=True)
class Status:
    enqueued: int
    completed: int


@dataclass
class Dump:
    rank: int
    entries: list[Entry]
    groups: dict[str, tuple[str, tuple[int, ...]]]  # description and members, by name
    statuses: dict[int, Status] | None


def parse_dump(rank: int, document: object, known_members: dict[str, tuple[int, ...]]) -> Dump:
    """Raises ValueError. `known_members` lets the ranks of a job share one tuple for each group."""
    if not isinstance(document, dict) or not document.keys() & {"entries", "pg_status", "pg_config"}:
        raise NotADump("it is no Flight Recorder dump")
    try:
        entries = _of(list, document.get("entries", []))
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
        groups = {
            _text(name): (_description(config.get("desc", "")), _members(config["ranks"], known_members))
            for name, config in document.get("pg_config", {}).items()
            if name != ""  # Gloo's
        }
        statuses = {
            _number(key): Status(
                _number(each["last_enqueued_collective"]), _number(each["last_completed_collective"])
            )
            for key, each in document.get("pg_status", {}).items()
        }
        parsed = sorted((_entry(index, each) for index, each in enumerate(entries)), key=lambda e: e.record)
    except KeyError as error:
        raise ValueError(f"the field {error} is missing") from error
    except (AttributeError, IndexError, TypeError, OverflowError) as error:
        raise ValueError(f"a field has the wrong form ({error})") from error
    return Dump(rank, parsed, groups, statuses if "pg_status" in document else None)


def _entry(index: int, fields: dict[str, Any]) -> Entry:
    group, description = fields["process_group"]
    name = _NAME.match(_text(fields["profiling_name"]))
    assert name is not None  # it matches the empty text
    sequence = _number(fields["collective_seq_id"] if "collective_seq_id" in fields else fields["seq_id"])
    dtype = _text(next(iter(fields.get("input_dtypes") or fields.get("output_dtypes") or ()), ""))
    return Entry(
        record=_number(fields.get("record_id", index)),
        group_id=_number(fields.get("pg_id", -1)),
        group=_text(group),
        description=_description(description),
        backend=name[1] or "nccl",
        name=name[2],
        peer=int(name[4]) if name[4] else None,
        sequence=max(sequence, 0),
        message_sequence=max(_number(fields.get("p2p_seq_id", 0)), 0),
        op_id=_number(fields.get("op_id", sequence)),
        is_message=name[2] in ("send", "recv") or bool(fields.get("is_p2p")),
        created_ns=_number(fields.get("time_created_ns", 0)),
        # Without timing, the state stays "scheduled" until a dump finds the end before the watchdog has.
        finished=bool(fields.get("retired")) or fields.get("state") == "completed",
        timeout=max(_number(fields.get("timeout_ms", 0)), 0) / 1000,
        dtype=_DTYPES.get(dtype, dtype.lower()),
        elements_in=_elements(fields.get("input_sizes")),
        elements_out=_elements(fields.get("output_sizes")),
        thread=_text(fields.get("thread_name", "")),
        sites=_sites(fields.get("frames") or []),
    )


def _of(kind: type[_T], value: object) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} where {kind.__name__} belongs")
    return value


def _text(value: object) -> str:
    return printable(_of(str, value), MAX_NAME_CHARS)


def _description(value: object) -> str:
    return _text(value).replace("undefined", "")


def _number(value: object) -> int:
    """The JSON form has some numbers as strings."""
    number = int(value) if isinstance(value, str) else _of(int, value)
    if abs(number) >= 2**63:
        raise OverflowError("a number is too large")
    return number


def _elements(sizes: Any) -> int:
    shapes = _of(list, sizes or [])[:MAX_TENSORS]
    return sum(math.prod(map(_number, shape[:MAX_DIMENSIONS])) for shape in shapes) % 2**63


def _members(ranks: object, known: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    if isinstance(ranks, str) and ranks in known:
        return known[ranks]
    members = tuple(map(_number, _of(list, json.loads(ranks) if isinstance(ranks, str) else ranks)))
    if len(set(members)) < len(members) or not all(0 <= member < MAX_WORLD_SIZE for member in members):
        raise ValueError(f"the members of a group are not distinct ranks below {MAX_WORLD_SIZE:,}")
    if isinstance(ranks, str):
        known[ranks] = members
    return members


def _sites(stack: list[dict[str, Any]]) -> tuple[str, ...]:
    sites = []
    for frame in stack[:MAX_FRAMES]:
        file = _of(str, frame["filename"])
        if file.endswith(".py") and not frames.is_library(file):
            sites.append(frames.call_site(file, _number(frame["line"]), _text(frame["name"])))
            if len(sites) == 2:
                break
    return tuple(sites)
