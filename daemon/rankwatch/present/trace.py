"""A job's latest operations in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankwatch.present.text import count, name_ranks
from rankwatch.proto.v1.attempt_pb2 import OperationKind
from rankwatch.proto.v1.query_pb2 import JobReport

# Perfetto takes 0 for the idle process, and shows each id after its name. These end in the rank.
_FIRST_PID = 1_000_000
_FIRST_TID = 10_000_000
_JOB_PID = 1
_MICROSECONDS = 1_000_000

Event = dict[str, object]


@dataclass(frozen=True)
class _Operation:
    rank: int
    host: str
    kind: OperationKind
    sequence: int
    step: int
    started_at: float
    seconds: float


def trace(report: JobReport) -> str:
    """The report must have operations. Times count from the first of them."""
    operations = sorted(_operations(report), key=lambda each: each.started_at)
    origin, threads = operations[0].started_at, itertools.count(_FIRST_TID)
    events = list(_job_events(report, origin))
    by_rank = defaultdict[int, list[_Operation]](list)
    for each in operations:
        by_rank[each.rank].append(each)
    for rank, own in sorted(by_rank.items()):
        pid = _FIRST_PID + rank
        events += _process(pid, f"rank {rank} ({own[0].host})")
        for name, row in _rows(own, origin):
            tid = next(threads)
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})
            events += (event | {"pid": pid, "tid": tid} for event in row)
    about = {"job": report.job, "origin": origin, "missing": missing_ranks(report)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}) + "\n"


def missing_ranks(report: JobReport) -> str:
    """In words, and empty if the trace has them all."""
    present = {rank for host in report.operations for rank in host.ranks}
    if len(present) >= report.world_size:
        return ""
    return f"the trace has only {name_ranks(present)} of {count(report.world_size, 'rank')}"


def _operations(report: JobReport) -> Iterator[_Operation]:
    for host in report.operations:
        columns = host.ranks, host.kind_indexes, host.sequences, host.steps, host.started_at, host.seconds
        for rank, index, sequence, step, started_at, seconds in zip(*columns, strict=True):
            yield _Operation(
                rank, host.host, host.kinds[index], sequence, step, host.origin + started_at, seconds
            )


def _process(pid: int, name: str) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}


def _job_events(report: JobReport, origin: float) -> Iterator[Event]:
    """Incidents from before the first operation would only stretch the timeline."""
    marks: list[tuple[float, str, Event]] = [
        (each.opened_at, f"incident: {each.kind}", {"id": each.id, "summary": each.summary})
        for each in report.incidents
        if each.opened_at >= origin
    ]
    missing = missing_ranks(report)
    if missing:
        marks.append((origin, missing, {}))
    if marks:
        yield from _process(_JOB_PID, f"{report.job}: {missing or 'incidents'}")
    for at, name, details in marks:
        when = round((at - origin) * _MICROSECONDS)
        yield {
            "ph": "i",
            "s": "p",
            "name": name,
            "ts": when,
            "pid": _JOB_PID,
            "tid": _JOB_PID,
            "args": details,
        }


def _rows(operations: Iterable[_Operation], origin: float) -> Iterator[tuple[str, list[Event]]]:
    """Slices in a row must nest, and asynchronous operations do not, so each takes the first free row."""
    groups = defaultdict[str, list[list[Event]]](list)
    free_at: dict[tuple[str, int], int] = {}
    for each in operations:
        start = round((each.started_at - origin) * _MICROSECONDS)
        length = max(round(each.seconds * _MICROSECONDS), 0)
        group, rows = each.kind.group, groups[each.kind.group]
        index = next(n for n in itertools.count() if free_at.get((group, n), 0) <= start)
        if index == len(rows):
            rows.append([])
        free_at[group, index] = start + max(length, 1)
        timing: Event = {"ph": "X", "dur": length} if length else {"ph": "i", "s": "t"}
        rows[index].append(_described(each) | timing | {"ts": start})
    for group, rows in sorted(groups.items()):
        for index, row in enumerate(rows):
            yield f"{group} (overlapping)" if index else group, row


def _described(operation: _Operation) -> Event:
    kind = operation.kind
    details = {name: getattr(kind, name) for name in ("group", "arguments", "call_site", "thread", "state")}
    return {
        "name": kind.op if kind.state == "finished" else f"{kind.op} ({kind.state})",
        "cat": kind.state,
        "args": details | {"rank": operation.rank, "sequence": operation.sequence, "step": operation.step},
    }
