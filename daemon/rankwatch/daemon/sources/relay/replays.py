"""Turns each event of a graph's replay into one event for each of its operations."""

from __future__ import annotations

from rankwatch.daemon.sources.relay.blocks import Columns
from rankwatch.daemon.sources.relay.definitions import Definitions, GraphPart
from rankwatch.daemon.sources.validation import within
from rankwatch.proto import ring as layout

MAX_REPLAYS_PER_LANE = 32_768
# Of one batch. Past this, a replay is known only by its last operation.
MAX_EXPANDED_STARTS = 16_384

# Keeps the operations in their order, and all of them within the time that a launch takes.
_APART_NS = 4
_UNKNOWN = GraphPart((0,), (0,))
_PLAIN_KINDS = {
    layout.REPLAY_START: layout.START,
    layout.REPLAY_END: layout.END,
    layout.REPLAY_UNOBSERVED: layout.UNOBSERVED,
    layout.REPLAY_PENDING: layout.PENDING,
}


def expand_replays(events: Columns, definitions: Definitions) -> Columns:
    if max(events.kinds) < layout.REPLAY_START:
        return events
    columns: list[list[int]] = [[] for _ in Columns._fields]
    room = MAX_EXPANDED_STARTS
    for event in zip(*events, strict=True):
        kind, lane_id, last, time_ns, reference, detail, flags = event
        if kind not in _PLAIN_KINDS:
            for column, value in zip(columns, event, strict=True):
                column.append(value)
            continue
        sizes = definitions.lanes[lane_id].replays
        if kind == layout.REPLAY_START:
            part = definitions.graph_parts.get(reference, _UNKNOWN)
            part = part if len(part.places) <= min(room, last) else _UNKNOWN
            size = sizes[last] = len(part.places)
            room -= size
            within(len(sizes), MAX_REPLAYS_PER_LANE, "unfinished replays in one group")
            times, references = [time_ns + _APART_NS * place for place in part.places], part.signatures
        else:
            size = sizes.get(last, 1) if kind == layout.REPLAY_PENDING else sizes.pop(last, 1)
            times, references = [time_ns] * size, (0,) * size
        sequences = range(last - size + 1, last + 1)
        same = [_PLAIN_KINDS[kind]] * size, [lane_id] * size, [detail] * size, [flags] * size
        for column, values in zip(columns, (*same[:2], sequences, times, references, *same[2:]), strict=True):
            column.extend(values)
        within(len(columns[0]), 16 * MAX_EXPANDED_STARTS, "events in the replays of one batch")
    return Columns(*columns)
