"""What each rank waits in, and for whom."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.model.calls import BACKGROUND, MAIN
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Job, Operation, Rank, State, Track

# A polling thread this far behind is starved, and what it calls pending may be over.
_STARVED_AFTER = 1.0
# A backend's clock for a timeout starts a little before ours.
_TIMEOUT_MARGIN = 0.9
_FEW_OPERATIONS = 16
_FEW_MEMBERS = 2

_started_at = attrgetter("started_at")


class Certainty(enum.IntEnum):
    """How sure it is that the rank is held by the operation."""

    OVERTAKEN = 0  # the rank has finished later operations, though it may have come back to this one
    POSTED = 1  # its handle has not been waited on, though its future may have; or events were lost
    SURE = 2


@dataclass(frozen=True)
class Wait:
    operation: Operation
    since: float
    certainty: Certainty = Certainty.SURE
    until: float | None = None  # when the rank gave up, by an error or by leaving

    def seconds(self, horizon: float) -> float:
        return self.operation.track.rank.activity.running_seconds(
            self.since, horizon if self.until is None else self.until
        )

    @property
    def was_mostly_suspended(self) -> bool:
        """A backend's timeout runs on while its process does not."""
        return self.until is not None and 2 * self.seconds(self.until) < self.until - self.since

    @property
    def timed_out(self) -> bool:
        if failure := self.operation.failure:
            return failure.code is FailureCode.TIMEOUT
        timeout = timeout_of(self.operation)
        return bool(
            timeout and self.until and self.until - self.operation.started_at >= timeout * _TIMEOUT_MARGIN
        )


@dataclass
class Attendance:
    """The members of one operation, by what they had done about it."""

    present: dict[int, Operation | None] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    unheard: list[int] = field(default_factory=list)
    unreached: list[int] = field(default_factory=list)  # present, but their GPUs are not


def timeout_of(operation: Operation) -> float | None:
    group = operation.channel.group
    return group.timeout if group else None


def members_of(operation: Operation) -> Sequence[int]:
    """The ranks without which it cannot finish."""
    channel, signature = operation.channel, operation.signature
    if signature and signature.members and not signature.needs_all_ranks:
        named = signature.members if operation.rank in signature.members else ()
        return sorted(set(named).intersection(channel.examined)) if channel.sample else named
    return channel.examined


def attendance(job: Job, operation: Operation, at: float = math.inf) -> Attendance:
    channel, found = operation.channel, Attendance()
    for member in members_of(operation):
        track = channel.tracks.get(member)
        if member == operation.rank:
            found.present[member] = operation
        elif not job.watched(member) or (track.position_unknown if track else channel.partly_forgotten):
            found.unheard.append(member)
        elif track is None:
            found.missing.append(member)
        elif not channel.aligned:  # only an operation that is pending there too can be the same one
            if track.pending:
                found.present[member] = next(iter(track.pending.values()))
            else:
                found.missing.append(member)
        else:
            theirs = track.pending.get(operation.sequence) or track.operation(operation.sequence)
            if track.reached >= operation.sequence and not (theirs and theirs.started_at > at):
                found.present[member] = theirs
                if theirs and is_unreached(theirs):
                    found.unreached.append(member)
            else:
                found.missing.append(member)
    return found


def is_starved(rank: Rank) -> bool:
    return rank.stopped or (rank.departure is None and rank.heard_until - rank.polled_at > _STARVED_AFTER)


def is_unreached(operation: Operation) -> bool:
    """Its rank's GPU is still in earlier work, or was when it failed."""
    # The GPU can get there and finish between two looks, and nobody looks after the end.
    is_followed = operation.state in (State.PENDING, State.FAILED)
    return operation.reached is False and is_followed and not is_starved(operation.track.rank)


def may_be_over(operation: Operation) -> bool:
    """Nothing shows that it is still going on."""
    if operation.state is State.PENDING:
        return (operation.end_hidden and operation.reached is not False) or is_starved(operation.track.rank)
    return operation.state is State.UNOBSERVED


def may_have_waited(context: CheckContext, rank: Rank, seconds: float) -> bool:
    """False if it surely has no wait this long. That is far quicker to tell than what its waits are."""
    if rank.failed or rank.departure:
        return True
    latest = context.horizon - seconds
    return any(
        track.last_end_unobserved
        or (track.pending and min(map(_started_at, track.pending.values())) <= latest)
        for track in rank.tracks
    )


def waits_of(context: CheckContext, rank: Rank) -> list[Wait]:
    """For each of the rank's flows of control, at most one operation or one coalesced batch."""
    error, departure = context.errors.get(rank.number), rank.departure
    failed = error.operation if error and not rank.recovered else None
    if error and failed and not failed.channel.is_nccl:
        return [Wait(failed, _since(rank, failed), until=error.at)]
    if not failed and departure and not departure.vanished and not departure.exception:
        return []
    until = error.at if error and failed else departure.left_at if departure else None
    waits = [wait for op in _unfinished(context, rank) if (wait := _wait_in(context, rank, op, until))]
    if failed:  # on a device, what times out first may only be queued behind what does not finish
        mates = [op for track in rank.tracks for op in track.recent.values() if op.batch is failed.batch]
        waits += [Wait(op, _since(rank, op), until=until) for op in (mates if failed.batch else [failed])]
    chosen = []
    for flow in (MAIN, BACKGROUND):
        if candidates := [wait for wait in waits if wait.operation.flow == flow]:
            first = min(candidates, key=_precedence)
            batch = first.operation.batch
            chosen += [wait for wait in candidates if wait.operation.batch is batch] if batch else [first]
    return chosen


def _precedence(wait: Wait) -> tuple[bool, bool, float]:
    return not wait.operation.blocking, wait.certainty is Certainty.OVERTAKEN, wait.operation.started_at


def left_behind(rank: Rank) -> Operation | None:
    """The rank's oldest unfinished collective that a peer has finished, which shows that it did its part."""
    found = []
    for track in rank.tracks:
        needing = (op for op in track.pending.values() if op.signature and op.signature.needs_everyone)
        oldest = next(needing, None)
        if oldest and not may_be_over(oldest) and not is_overtaken(rank, oldest):
            found.append(oldest)
    return min(filter(is_finished_by_a_peer, found), key=_started_at, default=None)


def is_finished_by_a_peer(operation: Operation) -> bool:
    """Then all members have done their part. Only a device runs a group's collectives strictly in order."""
    channel, signature = operation.channel, operation.signature
    in_order = channel.kind is ChannelKind.COLLECTIVE and channel.aligned and channel.is_nccl
    return (
        bool(in_order and signature and signature.needs_everyone) and operation.sequence <= channel.finished
    )


def _unfinished(context: CheckContext, rank: Rank) -> Iterator[Operation]:
    for track in rank.tracks:
        yield from _less_uneventful_replays(context, track)
        # Where ends cannot be seen, the first operation that a member has not started is surely unfinished.
        if track.last_end_unobserved and track.channel.aligned and track.closed_at is None:
            operation = track.operation(_started_by_all(context, track.channel) + 1)
            if operation and operation.state is State.UNOBSERVED:
                yield operation


def _less_uneventful_replays(context: CheckContext, track: Track) -> Iterator[Operation]:
    """Thousands may be pending, and of those only the first that lacks a member or its GPU is a wait."""
    pending, channel = track.pending, track.channel
    if len(pending) <= _FEW_OPERATIONS:
        yield from pending.values()
        return
    firsts = {*_eventful(context, channel), next(iter(pending))}
    yield from (
        op for n, op in pending.items() if n in firsts or not (op.signature and op.signature.captured)
    )


def _wait_in(context: CheckContext, rank: Rank, operation: Operation, until: float | None) -> Wait | None:
    kind = operation.channel.kind
    waited = operation.waited_at is not None or operation.blocking
    is_message = kind in (ChannelKind.PAIR, ChannelKind.ANY_SOURCE)
    if is_message and not waited and operation.posted and operation.taken:
        return None
    if may_be_over(operation) and not _lacks_another(context, operation):
        return None
    # What really holds the rank may be among its dropped events.
    maybe_earlier = not operation.blocking and any(track.has_unknown_pending for track in rank.tracks)
    certainty = Certainty.POSTED if operation.posted or maybe_earlier else Certainty.SURE
    # A root can finish its part, and a send can be buffered, without the others.
    one_sided = is_message or kind is ChannelKind.CREATION or _may_finish_without_all(operation)
    # Nobody holds the handle of such a message, so only C++ could be waiting on it.
    unseen = operation.state is State.UNOBSERVED or operation.end_hidden or (is_message and operation.taken)
    if not waited and (is_overtaken(rank, operation) or (one_sided and unseen)):
        certainty = Certainty.OVERTAKEN
    return Wait(operation, _since(rank, operation), certainty, until)


def _may_finish_without_all(operation: Operation) -> bool:
    signature, channel = operation.signature, operation.channel
    if not signature or not signature.is_rooted:
        return False
    if signature.op in ("reduce", "gather"):
        return signature.root != operation.rank
    source = channel.tracks.get(signature.root) if signature.root is not None else None
    return not (source and source.rank.watched and channel.aligned and source.reached < operation.sequence)


def is_overtaken(rank: Rank, operation: Operation) -> bool:
    return operation.started_at < rank.overtaken_before[operation.flow]


def _since(rank: Rank, operation: Operation) -> float:
    only_waits_when_asked = operation.channel.kind is not ChannelKind.COLLECTIVE or is_overtaken(
        rank, operation
    )
    since = operation.waited_at if only_waits_when_asked and operation.waited_at else operation.started_at
    return max(since, operation.reached_at or since)


def may_wait_unseen(context: CheckContext, rank: Rank) -> bool:
    """It could be waiting in something that we cannot follow, so it may be a suspect but no culprit."""
    if rank.has_unseen_calls:
        return True
    for track in rank.tracks:
        if track.has_unknown_pending:
            return True
        if track.last_end_unobserved or any(map(may_be_over, track.pending.values())):
            channel = track.channel
            if not _is_wholly_watched(context, channel) or (
                not channel.aligned and track.last_end_unobserved
            ):
                return True
    return False


def shared_attendance(context: CheckContext, operation: Operation, at: float = math.inf) -> Attendance:
    """As some member sees it, who is among the unreached if its GPU is. One for all members."""

    def compute() -> Attendance:
        found = attendance(context.job, operation, at)
        found.unreached += [operation.rank] * is_unreached(operation)
        return found

    signature, channel = operation.signature, operation.channel
    if len(channel.members) <= _FEW_MEMBERS or (signature and signature.members):
        return compute()
    return context.once((attendance, channel, operation.sequence if channel.aligned else 0, at), compute)


def _lacks_another(context: CheckContext, operation: Operation) -> bool:
    found = shared_attendance(context, operation)
    return any(member != operation.rank for member in (*found.missing[:2], *found.unreached[:2]))


def _started_by_all(context: CheckContext, channel: Channel) -> int:
    tracks, watched = channel.tracks, filter(context.job.watched, channel.examined)
    return context.once(
        (_started_by_all, channel), lambda: min(tracks[m].reached if m in tracks else 0 for m in watched)
    )


def _eventful(context: CheckContext, channel: Channel) -> set[int]:
    """The first operation that a member lacks, and each member's first that its GPU has not reached."""

    def compute() -> set[int]:
        firsts = {min(each.reached for each in channel.tracks.values()) + 1}
        for each in channel.tracks.values():
            firsts.update(itertools.islice((n for n, op in each.pending.items() if op.reached is False), 1))
        return firsts

    return context.once((_eventful, channel), compute)


def _is_wholly_watched(context: CheckContext, channel: Channel) -> bool:
    return context.once((_is_wholly_watched, channel), lambda: all(map(context.job.watched, channel.members)))
