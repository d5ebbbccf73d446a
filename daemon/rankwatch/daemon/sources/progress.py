"""What a rank's stream shows of how its time is spent: steps, expected waits and checkpoints."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rankwatch.common.limits import MAX_SUSPENSIONS
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.lulls import RankLulls, host_lulls
from rankwatch.daemon.sources.marks import first_mark_after, latest_mark
from rankwatch.daemon.sources.requests import host_requests
from rankwatch.diagnosis.model.activity import Interval, Phase, Spell
from rankwatch.diagnosis.model.departures import left_cleanly, was_told_to_stop
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import NEVER, Job, Rank
from rankwatch.diagnosis.model.suspensions import is_frozen, suspensions_of
from rankwatch.diagnosis.timing.step_spans import LONG_STEP_SECONDS
from rankwatch.diagnosis.timing.steps import Mark
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.peer_pb2 import Pause, Progress

# Of each, in one Progress.
MAX_MARKS = 64
MAX_PAUSES = 256
OUTCOMES = ("", "finished", "stopped", "failed")  # the later outweighs the earlier
_MAIN_THREAD = "MainThread"


class RankProgress:
    def __init__(self, rank: Rank, time_of: Callable[[int], float], is_resumed: bool = False) -> None:
        self.rank = rank
        self.marks: deque[Mark] | None = deque(maxlen=MAX_MARKS)
        self.lulls = RankLulls(rank, time_of)
        self.stepped_at = NEVER
        self.communicated_at = math.inf
        self._time_of = time_of
        self._marked_steps, self._marked_at = 0, NEVER
        # The steps that a rank has made before a stream was resumed are no progress now.
        self._counted_steps: int | None = None if is_resumed else 0
        self._suspended_until = NEVER
        self._ended: deque[Spell] = deque(maxlen=MAX_PAUSES)  # that the account has yet to hear of
        self._under_way: dict[str | None, Spell] = {}  # by thread, and None for `expected`

    def take_pauses(self, batch: ingest.Batch) -> None:
        """Before the batch's events, which they may excuse."""
        self.lulls.take(batch)
        for told in batch.expectations:
            self._expect(told, self._time_of(told.time_ns))
        for step in batch.checkpoints:
            thread, at = short(step.thread), self._time_of(step.time_ns)
            if not step.phase:
                self._end(thread, at)
            elif thread not in self._under_way and len(self._under_way) < MAX_MARKS:
                self._begin(
                    thread,
                    Spell(Phase.CHECKPOINT if thread == _MAIN_THREAD else Phase.BACKGROUND_CHECKPOINT, at),
                )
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
        departure = self.rank.departure
        until = min(now, self.rank.heard_until, departure.left_at if departure else now)
        spells = [(each, each.until) for each in self._ended]
        spells += [(each, min(each.until, until)) for each in self._under_way.values()]
        self._ended.clear()
        return (
            Pause(kind=each.phase.name, label=each.label, since=each.since, until=end) for each, end in spells
        )

    def _mark(self, marks: deque[Mark], batch: ingest.Batch) -> None:
        found = latest_mark(batch, self._time_of)
        # A rank that has stepped twice with no operation between may not communicate for long.
        if (
            self.stepped_at > NEVER
            and self.rank.steps > max(self._marked_steps, found.steps if found else 0) + 1
        ):
            found = Mark(self.rank.steps, self.stepped_at)
        if found and found.steps > self._marked_steps:
            # One mark for each batch would spread a long step over the quick ones that follow it.
            if found.at - self._marked_at >= LONG_STEP_SECONDS:
                first = first_mark_after(self._marked_steps, batch, self._time_of)
                marks.extend([first] if first and first.steps < found.steps else [])
            self._marked_steps, self._marked_at = found
            marks.append(found)

    def _take_suspensions(self, told: Sequence[ingest.Suspension]) -> None:
        activity, time_of, expected = self.rank.activity, self._time_of, self._under_way.get(None)
        activity.suspensions = [
            (time_of(s.since_ns), time_of(s.until_ns) if s.until_ns else math.inf) for s in told
        ]
        for since, until in activity.suspensions:
            if self._suspended_until < until < math.inf:
                since, self._suspended_until = max(since, self._suspended_until), until
                if expected and expected.since < since < expected.limit_at:  # which it does not use up
                    expected.limit_at += until - since

    def _expect(self, told: ingest.Expectation, at: float) -> None:
        before, label, limit_at = self._under_way.get(None), short(told.label), self._time_of(told.until_ns)
        if not (before and told.until_ns and (before.label, before.limit_at) == (label, limit_at)):
            self._end(None, at)
            if told.until_ns:
                self._begin(None, Spell(Phase.EXPECTED, at, label, limit_at))

    def _begin(self, key: str | None, spell: Spell) -> None:
        self._under_way[key] = spell
        if spell.phase is not Phase.BACKGROUND_CHECKPOINT:
            self.rank.activity.begin(spell)

    def _end(self, key: str | None, at: float) -> None:
        if spell := self._under_way.pop(key, None):
            spell.ended_at = at
            self._ended.append(spell)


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
        lulls=host_lulls([each.lulls for each in ranks], max(each.stepped_at for each in ranks), now),
        requests=host_requests([each.lulls.requests for each in ranks]),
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
        return [*rank.activity.suspensions, *frozen], rank.departure.ended_at if rank.departure else None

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
