"""What a rank's stream shows of how its time is spent: steps, expected waits and checkpoints."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rankwatch.daemon.model.departures import left_cleanly, was_told_to_stop
from rankwatch.daemon.model.pace import Expectation
from rankwatch.daemon.model.snapshot import NEVER, Rank
from rankwatch.daemon.sources.relay.definitions import short
from rankwatch.daemon.timing.excuses import Excuse, Excuses
from rankwatch.daemon.timing.steps import Mark
from rankwatch.daemon.timing.timeline import BACKGROUND_CHECKPOINT, CHECKPOINT, EXPECTED
from rankwatch.proto.ring import REPLAY_START, START
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1.peer_pb2 import Pause, Progress

# Of each, in one Progress.
MAX_MARKS = 64
MAX_PAUSES = 256
OUTCOMES = ("", "finished", "stopped", "failed")  # the later outweighs the earlier
_MAIN_THREAD = "MainThread"


class RankProgress:
    def __init__(self, rank: Rank, excuses: Excuses, time_of: Callable[[int], float]) -> None:
        self.rank = rank
        self.marks: deque[Mark] | None = deque(maxlen=MAX_MARKS)
        self.stepped_at = NEVER
        self.communicated_at = math.inf
        self._excuses = excuses
        self._time_of = time_of
        self._marked_steps = self._counted_steps = 0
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

    def take_steps(self, batch: ingest.Batch) -> None:
        rank = self.rank
        rank.steps = max(rank.steps, batch.optimizer_steps)
        if rank.steps > self._counted_steps:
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
        if self.rank.steps > max(self._marked_steps, found.steps if found else 0) + 1:
            found = Mark(self.rank.steps, self.stepped_at)
        if found and found.steps > self._marked_steps:
            self._marked_steps = found.steps
            marks.append(found)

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


def _outcome(rank: Rank) -> str:
    if rank.departure is None:
        return ""
    return "finished" if left_cleanly(rank) else "stopped" if was_told_to_stop(rank) else "failed"


def _known(time: float) -> float | None:
    return time if math.isfinite(time) else None
