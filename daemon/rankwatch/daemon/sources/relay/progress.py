"""What a rank's stream shows of how its time is spent: steps, expected waits and checkpoints."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rankwatch.common.limits import MAX_SUSPENSIONS
from rankwatch.daemon.sources.relay.definitions import short
from rankwatch.diagnosis.model.departures import left_cleanly, was_told_to_stop
from rankwatch.diagnosis.model.pace import Expectation
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import NEVER, Interval, Job, Rank
from rankwatch.diagnosis.model.suspensions import is_frozen, suspensions_of
from rankwatch.diagnosis.timing.excuses import Excuse, Excuses
from rankwatch.diagnosis.timing.steps import Mark
from rankwatch.diagnosis.timing.timeline import BACKGROUND_CHECKPOINT, CHECKPOINT, EXPECTED
from rankwatch.proto.ring import REPLAY_START, START
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.peer_pb2 import Pause, Progress

# Of each, in one Progress.
MAX_MARKS = 64
MAX_PAUSES = 256
OUTCOMES = ("", "finished", "stopped", "failed")  # the later outweighs the earlier
_MAIN_THREAD = "MainThread"


class RankProgress:
    def __init__(
        self, rank: Rank, excuses: Excuses, time_of: Callable[[int], float], is_resumed: bool = False
    ) -> None:
        self.rank = rank
        self.marks: deque[Mark] | None = deque(maxlen=MAX_MARKS)
        self.stepped_at = NEVER
        self.communicated_at = math.inf
        self._excuses = excuses
        self._time_of = time_of
        self._marked_steps = 0
        # The steps that a rank has made before a stream was resumed are no progress now.
        self._counted_steps: int | None = None if is_resumed else 0
        self._suspended_until = NEVER
        self._ended: deque[Pause] = deque(maxlen=MAX_PAUSES)
        self._under_way: dict[str | None, tuple[Pause, Excuse]] = {}  # by thread, and None for `expected`

    def take_pauses(self, batch: ingest.Batch) -> None:
        """Before the batch's events, which they may excuse."""
        for told in batch.expectations:
            self._expect(told, self._time_of(told.time_ns))
        for step in batch.checkpoints:
            thread, at = short(step.thread), self._time_of(step.time_ns)
            if not step.phase:
                self._end(thread, at)
            elif thread not in self._under_way and len(self._under_way) < MAX_MARKS:
                kind = CHECKPOINT if thread == _MAIN_THREAD else BACKGROUND_CHECKPOINT
                self._begin(thread, Pause(kind=kind, since=at, until=math.inf))
        if batch.suspensions:
            self._take_suspensions(batch.suspensions[-MAX_SUSPENSIONS:])

    def take_steps(self, batch: ingest.Batch) -> None:
        rank = self.rank
        rank.steps = max(rank.steps, batch.optimizer_steps)
        if self._counted_steps is None:
            self._counted_steps = max(rank.steps, batch.optimizer_steps)
        elif rank.steps > self._counted_steps:
            self._counted_steps, self.stepped_at = (
                rank.steps,
                self._time_of(batch.complete_until_ns or batch.polled_ns),
            )
        if self.communicated_at == math.inf:
            firsts = (t.operation(t.base + 1) for t in rank.tracks if not t.channel.is_setup)
            self.communicated_at = min((each.started_at for each in firsts if each), default=math.inf)
        if self.marks is not None and rank.steps > self._marked_steps:
            self._mark(self.marks, batch)

    def pauses(self, now: float) -> Iterator[Pause]:
        """Those that have ended since the last time, and those under way."""
        while self._ended:
            yield self._ended.popleft()
        departure = self.rank.departure
        until = min(now, self.rank.heard_until, departure.left_at if departure else now)
        for pause, _ in self._under_way.values():
            yield Pause(kind=pause.kind, label=pause.label, since=pause.since, until=min(pause.until, until))

    def _mark(self, marks: deque[Mark], batch: ingest.Batch) -> None:
        events, found = batch.events, None
        for kind, steps, time_ns in zip(
            events.kinds[::-1], events.details[::-1], events.times_ns[::-1], strict=True
        ):
            if kind in (START, REPLAY_START):
                if found and steps != found.steps:
                    break
                found = Mark(steps, self._time_of(time_ns))
        # A rank that has stepped twice with no operation between may not communicate for long.
        if (
            self.stepped_at > NEVER
            and self.rank.steps > max(self._marked_steps, found.steps if found else 0) + 1
        ):
            found = Mark(self.rank.steps, self.stepped_at)
        if found and found.steps > self._marked_steps:
            self._marked_steps = found.steps
            marks.append(found)

    def _take_suspensions(self, told: Sequence[ingest.Suspension]) -> None:
        rank, time_of = self.rank, self._time_of
        rank.suspensions = [
            (time_of(s.since_ns), time_of(s.until_ns) if s.until_ns else math.inf) for s in told
        ]
        for since, until in rank.suspensions:
            if self._suspended_until < until < math.inf:
                self._extend_expectation(max(since, self._suspended_until), until)
                self._suspended_until = until

    def _extend_expectation(self, since: float, until: float) -> None:
        """A suspension does not use up the limit of an expected wait."""
        expected = self.rank.expectation
        if expected and None in self._under_way and expected.since < since < expected.limit_at:
            pause, excuse = self._under_way[None]
            pause.until = excuse.until = expected.limit_at + until - since
            self.rank.expectation = dataclasses.replace(expected, limit_at=pause.until)

    def _expect(self, told: ingest.Expectation, at: float) -> None:
        rank, before, label = self.rank, self.rank.expectation, short(told.label)
        self._end(None, at)
        if told.until_ns:
            limit_at = self._time_of(told.until_ns)
            goes_on = (
                before and before.ended_at is None and (before.label, before.limit_at) == (label, limit_at)
            )
            rank.expectation = before if goes_on else Expectation(label, at, limit_at)
            self._begin(None, Pause(kind=EXPECTED, label=label, since=at, until=limit_at))
        elif before and before.ended_at is None:
            rank.expectation = dataclasses.replace(before, ended_at=at)

    def _begin(self, key: str | None, pause: Pause) -> None:
        excuse = Excuse(pause.since, pause.until)
        self._under_way[key] = (
            pause,
            excuse if pause.kind == BACKGROUND_CHECKPOINT else self._excuses.add(excuse),
        )

    def _end(self, key: str | None, at: float) -> None:
        if key in self._under_way:
            pause, excuse = self._under_way.pop(key)
            excuse.covers_next = at <= pause.until
            pause.until = excuse.until = min(at, pause.until)
            self._ended.append(pause)


def host_progress(ranks: Sequence[RankProgress], started_at: float, now: float) -> Progress:
    """Takes what is new from the ranks."""
    departures = [each.rank.departure for each in ranks if each.rank.departure]
    ends = [each.ended_at or each.exited_at or each.left_at for each in departures]
    told = Progress(
        started_at=started_at,
        communicated_at=_known(min(each.communicated_at for each in ranks)),
        progressed_at=_known(max(max(each.stepped_at, *each.rank.active_at) for each in ranks)),
        left_at=min((each.left_at for each in departures), default=None),
        ended_at=max(ends) if len(ends) == len(ranks) else None,
        outcome=max((_outcome(each.rank) for each in ranks), key=OUTCOMES.index),
        steps=max(each.rank.steps for each in ranks),
        pauses=[pause for each in ranks for pause in each.pauses(now)][-MAX_PAUSES:],
    )
    # One rank's marks serve. Until a rank has stepped, it could be any of them.
    marking = next((each for each in ranks if each.marks), None)
    if marking and marking.marks:
        told.marked_steps.extend(mark.steps for mark in marking.marks)
        told.marked_at.extend(mark.at for mark in marking.marks)
        for each in ranks:
            each.marks = deque(maxlen=MAX_MARKS) if each is marking or marking.rank.departure else None
    return told


def host_suspensions(job: Job, now: float) -> list[Interval]:
    def of(rank: Rank) -> tuple[Sequence[Interval], float | None]:
        frozen = [(rank.heard_until, math.inf)] if is_frozen(rank, now - job.silent_after) else []
        return [*rank.suspensions, *frozen], rank.departure.ended_at if rank.departure else None

    if is_gathering(job, now):
        return []
    return suspensions_of(map(of, job.watched_ranks()), job.stall_after, now)[-MAX_SUSPENSIONS:]


def encode_intervals(intervals: Sequence[Interval]) -> list[peer.Interval]:
    return [peer.Interval(since=since, until=until) for since, until in intervals]


def decode_intervals(told: Sequence[peer.Interval], offset: float) -> list[Interval]:
    intervals = ((each.since + offset, each.until + offset) for each in told[-MAX_SUSPENSIONS:])
    return [(since, until) for since, until in intervals if -math.inf < since < until]


def _outcome(rank: Rank) -> str:
    if rank.departure is None:
        return ""
    return "finished" if left_cleanly(rank) else "stopped" if was_told_to_stop(rank) else "failed"


def _known(time: float) -> float | None:
    return time if math.isfinite(time) else None
