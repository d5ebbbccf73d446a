"""The latest operations of a host's ranks, for a job's trace."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from rankwatch.diagnosis.model.reconcile import KEPT_OPERATIONS
from rankwatch.diagnosis.model.snapshot import Job, Operation, Rank, State
from rankwatch.present.wording import phrases
from rankwatch.proto.v1.attempt_pb2 import HostOperations

# Of a job, shared among its ranks. Each has at least one.
MAX_OPERATIONS = 8_192


def recent_operations(job: Job, now: float) -> HostOperations:
    most = min(max(MAX_OPERATIONS // job.world_size, 1), KEPT_OPERATIONS)
    told, kinds = HostOperations(taken_at=now), dict[object, int]()
    for rank in job.ranks.values():
        told.host = rank.placement.host
        known_until = min(now, rank.heard_until, rank.departure.left_at if rank.departure else now)
        for operation in heapq.nlargest(most, _candidates(rank, most), key=_interest):
            signature, state = operation.signature, operation.state
            if (key := (signature, operation.channel, state)) not in kinds:
                kinds[key] = len(kinds)
                told.kinds.add(
                    op=phrases.op_name(operation),
                    arguments=phrases.arguments(signature),
                    group=phrases.group_label(operation.channel),
                    call_site=signature and signature.call_site,
                    thread=signature and signature.thread,
                    state=state.value,
                )
            until = known_until if state is State.PENDING else operation.ended_at or operation.started_at
            told.ranks.append(rank.number)
            told.kind_indexes.append(kinds[key])
            told.sequences.append(operation.sequence)
            told.steps.append(operation.step)
            told.started_at.append(operation.started_at)
            told.seconds.append(max(until - operation.started_at, 0))
    return told


def _candidates(rank: Rank, most: int) -> Iterator[Operation]:
    """Of each track, those up to the one that it waits in: a host may have queued thousands more."""
    for track in heapq.nlargest(most, rank.tracks, key=lambda track: (bool(track.pending), track.started)):
        last = min(track.settled_until + 1, track.started)
        yield from filter(None, map(track.operation, range(max(last - most, 0) + 1, last + 1)))


def _interest(operation: Operation) -> tuple[bool, float]:
    return operation.state in (State.PENDING, State.FAILED), operation.started_at
