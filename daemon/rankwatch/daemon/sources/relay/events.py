"""Applies a rank's events to its tracks."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.common.failures import FailureCode
from rankwatch.daemon.sources.relay.blocks import Columns, take_blocks
from rankwatch.daemon.sources.relay.definitions import Definitions, LaneState, TimedStart
from rankwatch.daemon.sources.relay.replays import expand_replays
from rankwatch.daemon.sources.totals import RankTotals
from rankwatch.daemon.sources.validation import require
from rankwatch.diagnosis.model.calls import MAIN, Signature
from rankwatch.diagnosis.model.snapshot import LONG_WAIT_SECONDS, Failure, Operation, Rank, State
from rankwatch.diagnosis.timing.collector import TimedBlock, Timing
from rankwatch.diagnosis.timing.rank_times import HostEnd, RankTimes
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import COARSE, END, START
from rankwatch.proto.v1 import ingest_pb2 as ingest

MAX_BEING_TIMED = 512  # for each lane

_FINISHED = State.FINISHED  # an enum is slow to look in
_UNKNOWN_KIND = "an event has no known kind"
_UNKNOWN_FAILURE = Failure(FailureCode.ABORTED, "(the error's text was lost)")


def apply_events(
    events: ingest.Events, offset: float, definitions: Definitions, totals: RankTotals, times: RankTimes
) -> None:
    """`offset` turns the rank's clock into the sidecar's."""
    lanes, signature_of = definitions.lanes, definitions.signatures.get
    # A slice copies a column several times faster than iterating does.
    columns = Columns(*(getattr(events, name)[:] for name in Columns._fields))
    require(lanes.keys() >= set(columns.lanes), "an event names an undefined lane")
    require(max(columns.kinds) < layout.KINDS, _UNKNOWN_KIND)
    host_ends: list[HostEnd] = []
    timed: list[TimedBlock] = []
    columns = _note_timed_starts(expand_replays(columns, definitions), offset, definitions)
    columns = take_blocks(columns, offset, definitions, timed)
    for kind, lane_id, sequence, time_ns, reference, detail, flags in zip(*columns, strict=True):
        lane, at = lanes[lane_id], time_ns * 1e-9 + offset
        if kind == START:
            _start(lane, sequence, signature_of(reference), at, detail, flags)
        elif kind == END:
            _finish(lane, sequence, at, detail, flags, host_ends)
        elif kind == layout.PENDING:
            _update(lane, sequence, at, detail, flags)
        elif kind == layout.TIMED:
            _time_on_device(lane, sequence, detail * 1e-9, reference, flags, times)
        elif kind == layout.UNOBSERVED:
            _close(lane, sequence, State.UNOBSERVED, detail)
            lane.track.last_end_unobserved = True
        elif kind == layout.FAILED:
            failure = definitions.failures.get(reference, _UNKNOWN_FAILURE)
            totals.failures[failure.code] += 1
            _fail(lane, sequence, at, detail, failure)
        else:
            require(kind == layout.REFUSED, _UNKNOWN_KIND)
            _refuse(lane, sequence)
    times.on_host(host_ends, timed)


def lose_events(rank: Rank, until: float) -> None:
    """Any pending operation may have ended among the lost events, and any other may have begun."""
    rank.active_at = [until, until]
    for track in rank.tracks:
        for operation in track.pending.values():
            operation.state = State.UNOBSERVED
            if not operation.taken:  # refused, perhaps, and its number used again
                track.recent.pop(operation.sequence, None)
        track.pending.clear()
        track.has_unknown_pending = True


def apply_counters(counters: Iterable[ingest.LaneCounters], lanes: dict[int, LaneState]) -> None:
    for counter in counters:
        require(counter.lane in lanes, "counters name an undefined lane")
        track = lanes[counter.lane].track
        track.counter_started = counter.started
        track.has_unknown_pending = counter.pending > len(track.pending)
        if not counter.pending and not track.last_end_unobserved and track.rank.failed is None:
            track.finished = counter.started


# `_start` and `_finish` run for very many events, so they use no property, no `max` and no helper.


def _start(
    lane: LaneState, sequence: int, signature: Signature | None, at: float, step: int, flags: int
) -> None:
    track = lane.track
    operation = track.pending[sequence] = track.recent[sequence] = Operation(
        track, sequence, signature, at, step
    )
    track.started, track.rank.steps = sequence, step
    if flags:
        _copy_flags(operation, START, flags)
        if operation.raced and (previous := track.recent.get(sequence - 1)):
            previous.raced = True
    if lane.involves_others:
        track.rank.active_at[signature.flow if signature else MAIN] = at
    if signature:
        operation.end_hidden = signature.captured
        totals = lane.totals_by_op[signature.op]
        totals.started += 1
        totals.bytes += signature.bytes


def _finish(
    lane: LaneState, sequence: int, at: float, backend_sequence: int, flags: int, host_ends: list[HostEnd]
) -> None:
    track = lane.track
    rank, channel = track.rank, track.channel
    if sequence > track.finished:
        track.finished = sequence
    if sequence > channel.finished:
        channel.finished = sequence
    track.last_end_unobserved = False
    operation = track.pending.pop(sequence, None)
    if operation is None:
        rank.active_at = [at, at]
        return
    operation.state, operation.taken, operation.blocking = _FINISHED, True, False
    operation.backend_sequence, operation.ended_at = backend_sequence, at
    signature, began, flow = operation.signature, operation.started_at, MAIN
    seconds = at - began if at > began else 0.0
    if signature:
        flow = signature.flow
        lane.totals_by_op[signature.op].durations["coarse" if flags & COARSE else "host"].add(seconds)
        if not flags & COARSE and lane.is_timed:
            host_ends.append((began + seconds, began, track, sequence, operation.step, signature, flags))
    if lane.involves_others:
        rank.active_at[flow] = at
        if seconds > LONG_WAIT_SECONDS:
            rank.active_at = [at, at]
        # A host makes groups whatever its GPU still waits in.
        if began > rank.overtaken_before[flow] and not lane.is_setup:
            rank.overtaken_before[flow] = began
        if rank.failed and began >= (rank.failed.ended_at or at):
            rank.recovered = True


def _note_timed_starts(events: Columns, offset: float, definitions: Definitions) -> Columns:
    """Without that flag, they can go into blocks."""
    if max(events.flags) < layout.BEING_TIMED:
        return events
    flags = list(events.flags)
    for at in [
        at for at, each in enumerate(flags) if each & layout.BEING_TIMED and events.kinds[at] == START
    ]:
        flags[at] &= ~layout.BEING_TIMED
        if signature := definitions.signatures.get(events.references[at]):
            waiting = definitions.lanes[events.lanes[at]].being_timed
            began = events.times_ns[at] * 1e-9 + offset
            waiting[events.sequences[at]] = TimedStart(signature, began, events.details[at])
            if len(waiting) > MAX_BEING_TIMED:
                del waiting[next(iter(waiting))]
    return events._replace(flags=flags)


def _copy_flags(operation: Operation, kind: int, flags: int) -> None:
    for name, bit in layout.FLAGS_BY_NAME[kind].items():
        setattr(operation, name, flags & bit != 0)


def _close(lane: LaneState, sequence: int, state: State, backend_sequence: int) -> Operation | None:
    if operation := lane.track.pending.pop(sequence, None):
        operation.state, operation.taken, operation.blocking = state, True, False
        operation.backend_sequence = backend_sequence
    return operation


def _time_on_device(
    lane: LaneState, sequence: int, seconds: float, weight: int, flags: int, times: RankTimes
) -> None:
    start = lane.being_timed.pop(sequence, None)
    if start and flags & layout.POSTED:
        lane.being_timed[sequence] = start._replace(span=max(seconds, 1e-9))
    elif start:
        if not start.span:
            lane.totals_by_op[start.signature.op].durations["device"].add(seconds)
        if lane.is_timed:
            blocking, weight = bool(flags & layout.WAITED), max(weight, 1)
            timing = Timing(
                lane.track.rank.number, seconds, 0, blocking, start.step, start.signature, weight=weight
            )
            times.on_device(lane.track, sequence, timing._replace(span=start.span), start.at)


def _update(lane: LaneState, sequence: int, at: float, backend_sequence: int, flags: int) -> None:
    # The polling thread may write this just after the calling thread wrote the end.
    if operation := lane.track.pending.get(sequence):
        operation.taken, operation.backend_sequence = True, backend_sequence
        _copy_flags(operation, layout.PENDING, flags)
        _take_arrival(operation, at, flags)
        if flags & layout.BATCHED and operation.batch is None:
            _join_batch(operation)
        if flags & layout.WAITED and operation.waited_at is None:
            operation.waited_at = lane.track.rank.active_at[operation.flow] = at


def _take_arrival(operation: Operation, at: float, flags: int) -> None:
    if operation.reached is False and not flags & layout.NOT_REACHED:
        # Where ends are hidden, this is the only sign that its GPU moves.
        operation.reached_at = operation.track.rank.active_at[operation.flow] = at
    operation.reached = (
        bool(flags & layout.REACHED) if flags & (layout.REACHED | layout.NOT_REACHED) else None
    )


def _join_batch(operation: Operation) -> None:
    channel, start = operation.channel, operation.started_at
    earlier = (
        other
        for track in operation.track.rank.tracks
        if track.channel.group is channel.group and track.channel.backend == channel.backend
        for other in track.pending.values()
        if other.started_at < start
    )
    if previous := max(earlier, key=lambda other: other.started_at, default=None):
        operation.batch = previous.batch = previous.batch or previous


def _fail(lane: LaneState, sequence: int, at: float, backend_sequence: int, failure: Failure) -> None:
    rank = lane.track.rank
    operation = _close(lane, sequence, State.FAILED, backend_sequence)
    operation = operation or Operation(lane.track, sequence, None, at, state=State.FAILED)
    operation.ended_at, operation.failure = at, failure
    if rank.failed is None or rank.recovered:
        rank.failed, rank.recovered = operation, False


def _refuse(lane: LaneState, sequence: int) -> None:
    track = lane.track
    track.pending.pop(sequence, None)
    track.recent.pop(sequence, None)
    track.started = max(sequence - 1, 0)
    track.counter_started = min(track.counter_started, track.started)
