"""Takes a batch's uneventful operations in as columns, which costs a fraction of one event at a time.

The snapshot then says just what it would have said otherwise. The last such operation of each lane is left
to `events`, and so sets all that depends on what came last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import gt, itemgetter, sub
from typing import NamedTuple

from rankwatch.daemon.sources.relay.definitions import Definitions, LaneState
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN
from rankwatch.diagnosis.model.snapshot import LONG_WAIT_SECONDS, OperationBlock
from rankwatch.diagnosis.timing.collector import TimedBlock
from rankwatch.proto.ring import COARSE, END, FAILED, KINDS, PENDING, START, TIMED

SHORTEST_STRETCH = 16


class Columns(NamedTuple):
    kinds: Sequence[int]
    lanes: Sequence[int]
    sequences: Sequence[int]
    times_ns: Sequence[int]
    references: Sequence[int]
    details: Sequence[int]
    flags: Sequence[int]


def take_blocks(events: Columns, offset: float, definitions: Definitions, timed: list[TimedBlock]) -> Columns:
    """Returns the events that are left."""
    if len(events.kinds) < 2 * SHORTEST_STRETCH or FAILED in events.kinds:
        return events
    places: defaultdict[int, list[int]] = defaultdict(list)
    for place, (lane_id, kind) in enumerate(zip(events.lanes, events.kinds, strict=True)):
        places[lane_id * KINDS + kind].append(place)
    # Whole groups, because a coalesced operation looks for its mates on the group's other lanes.
    eventful = {
        definitions.lanes[key // KINDS].track.channel.group
        for key, at in places.items()
        if key % KINDS not in (END, TIMED)
        and (key % KINDS not in (START, PENDING) or any(map(events.flags.__getitem__, at)))
    }
    for lane_id in {key // KINDS for key in places}:
        lane, starts, ends = definitions.lanes[lane_id], *(places[lane_id * KINDS + k] for k in (START, END))
        if lane.track.channel.group not in eventful and (whole := _whole(lane, events, starts, ends)):
            first_end, count = whole
            own_ends = slice(first_end, first_end + count)
            if _is_plain(events, starts[: count + 1], definitions) and _take(
                lane, events, starts[:count], ends[own_ends], offset, definitions, timed
            ):
                del starts[:count], ends[own_ends]
    left = sorted(place for at in places.values() for place in at)
    # At least two are left, so this gives tuples.
    return events if len(left) == len(events.kinds) else Columns(*map(itemgetter(*left), events))


def _whole(lane: LaneState, events: Columns, starts: list[int], ends: list[int]) -> tuple[int, int] | None:
    """Which of the ends is that of the first start, and how many operations from there make a block."""
    track = lane.track
    if min(len(starts), len(ends)) <= SHORTEST_STRETCH or track.rank.failed:
        return None
    started, ended = itemgetter(*starts)(events.sequences), itemgetter(*ends)(events.sequences)
    first, first_end = started[0], started[0] - ended[0]
    count = len(ended) - first_end - 1
    if first_end < 0 or not SHORTEST_STRETCH <= count < len(started):
        return None
    is_new = first > max(
        track.started, max(track.pending, default=0), *(each.last for each in track.blocks[-1:])
    )
    in_order = all(each == tuple(range(each[0], each[0] + len(each))) for each in (started, ended))
    return (first_end, count) if is_new and in_order and all(map(gt, ends[first_end:], starts)) else None


def _is_plain(events: Columns, starts: list[int], definitions: Definitions) -> bool:
    """All have known signatures, of one flow."""
    signatures = map(definitions.signatures.get, set(itemgetter(*starts)(events.references)))
    return {signature.flow if signature else None for signature in signatures} in ({MAIN}, {BACKGROUND})


def _take(
    lane: LaneState,
    events: Columns,
    starts: list[int],
    ends: list[int],
    offset: float,
    definitions: Definitions,
    timed: list[TimedBlock],
) -> bool:
    of_starts, of_ends, track = itemgetter(*starts), itemgetter(*ends), lane.track
    began = [time_ns * 1e-9 + offset for time_ns in of_starts(events.times_ns)]
    ended = [time_ns * 1e-9 + offset for time_ns in of_ends(events.times_ns)]
    seconds, flags = list(map(sub, ended, began)), of_ends(events.flags)
    coarseness = {each & COARSE for each in set(flags)}
    if len(coarseness) > 1 or min(seconds) < 0 or max(seconds) > LONG_WAIT_SECONDS or began != sorted(began):
        return False
    signatures = list(map(definitions.signatures.__getitem__, of_starts(events.references)))
    first, steps = events.sequences[starts[0]], of_starts(events.details)
    block = OperationBlock(first, signatures, began, ended, steps, of_ends(events.details))
    track.blocks += (block,)

    by_op: defaultdict[str, list[float]] = defaultdict(list)
    for signature, each in zip(signatures, seconds, strict=True):
        by_op[signature.op].append(each)
    for op, durations in by_op.items():
        lane.totals_by_op[op].started += len(durations)
        lane.totals_by_op[op].durations["coarse" if COARSE in coarseness else "host"].add_all(durations)
    for signature, uses in Counter(signatures).items():
        lane.totals_by_op[signature.op].bytes += uses * signature.bytes
    if COARSE not in coarseness and lane.is_timed:
        timed.append(TimedBlock(track, block, seconds, flags, range(first, block.last + 1)))
    return True
