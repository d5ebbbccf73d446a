"""Accounts for the times in which training stood still, by what ranks did in them."""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.lulls import MAX_ERRAND_TIMES
from rankwatch.diagnosis.model.activity import SHORTEST_PAUSE_SECONDS, Interval, Phase
from rankwatch.diagnosis.model.errands import MAX_ERRAND_RANKS, Errand, Work
from rankwatch.diagnosis.model.snapshot import NEVER, Job
from rankwatch.diagnosis.timing.timeline import Cause, Stretch, Timeline
from rankwatch.proto.v1 import attempt_pb2 as attempt
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_UNSETTLED = 256
MAX_STANDSTILLS = 64

# By then all hosts have said who else was on an errand, and the timings of those who waited are in.
_SETTLING_SECONDS = 5.0
_REPORTED_SECONDS = 3.0
# For each time. Less is what was left over where another errand, which has the time, began or ended.
_LEAST_SECONDS = 1.0
_WORKS = {each.value for each in Work}
_BEFORE_PAUSES = [phase for phase in Phase if phase < Phase.PAUSE]


@dataclass
class _Pause:
    errand: Errand
    since: float
    until: float
    work: str
    is_part_of_a_step: bool
    is_waiting: bool
    is_before_training: bool
    ranks: set[int]
    rank_count: int

    @property
    def seconds(self) -> float:
        return self.until - self.since

    @property
    def cause(self) -> Cause:
        """Of errands at one time, work names the pause. Failing that, what the fewest ranks did."""
        order = not self.work, self.is_waiting, self.rank_count.bit_length()
        return Cause(Phase.PAUSE, _label(self.errand), order=order)


@dataclass
class _Total:
    times: int = 0
    ranks: set[int] = field(default_factory=set)
    rank_count: int = 0

    def count(self, pause: _Pause) -> None:
        self.times, self.ranks = self.times + 1, _lowest(self.ranks | pause.ranks)
        self.rank_count = max(self.rank_count, pause.rank_count, len(self.ranks))


class PauseAccount:
    def __init__(self, timeline: Timeline) -> None:
        self.is_serving = False
        self._timeline = timeline
        self._moved_at = NEVER
        self._standstills: deque[Interval] = deque(maxlen=MAX_STANDSTILLS)
        self._unsettled: list[_Pause] = []
        self._under_way: dict[object, list[_Pause]] = {}  # by host
        self._totals: defaultdict[str, _Total] = defaultdict(_Total)

    def take(self, told: peer.Lulls, host: object, offset: float, job: Job) -> None:
        self.is_serving = told.serving
        if told.HasField("moved_at") and self._moved_at < (at := told.moved_at + offset) < math.inf:
            if at - self._moved_at >= SHORTEST_PAUSE_SECONDS / 2:
                self._standstills.append((self._moved_at, at))
            self._moved_at = at
        if told.ended:
            self._unsettled = _joined([*self._unsettled, *_decode(told.ended, offset, job)])[-MAX_UNSETTLED:]
        self._under_way.pop(host, None)
        if told.under_way:
            self._under_way[host] = list(_decode(told.under_way, offset, job))

    def settle(self, now: float, job: Job, counted_from: float, has_ended: bool) -> None:
        if has_ended:
            self._unsettled, self._under_way = self._open(), {}
        due = [each for each in self._unsettled if has_ended or now - each.until >= _SETTLING_SECONDS]
        self._unsettled = [each for each in self._unsettled if each not in due]
        for pause in [each for each in due if self._counts(each, job) and each.until > counted_from]:
            label = self._timeline.add(pause.cause, max(pause.since, counted_from), pause.until).label
            self._totals[label].count(pause)
        self.show_open_ones(job)
        if due:
            self._timeline.drop_explained_waits()

    def show_open_ones(self, job: Job) -> None:
        counting = (each for each in self._open() if self._counts(each, job))
        self._timeline.provisional = [Stretch(each.since, each.until, each.cause) for each in counting]

    def totals(self, by_cause: Mapping[Cause, float], job: Job) -> list[attempt.PauseTotal]:
        seconds, totals = defaultdict[str, float](float), defaultdict[str, _Total](_Total)
        for cause, each in by_cause.items():
            seconds[cause.label] += each if cause.phase is Phase.PAUSE else 0
        totals.update((label, dataclasses.replace(total)) for label, total in self._totals.items())
        for pause in (each for each in self._open() if self._counts(each, job)):
            totals[_label(pause.errand)].count(pause)
        found = (
            attempt.PauseTotal(errand=_encode(label, total), times=total.times, seconds=seconds[label])
            for label, total in totals.items()
            if seconds[label] >= _LEAST_SECONDS * total.times
        )
        return sorted(found, key=lambda total: -total.seconds)

    def current(self, now: float, job: Job, hung_at: float) -> attempt.CurrentPause | None:
        """`hung_at` is when an incident last held ranks up."""
        patience = _REPORTED_SECONDS + job.silent_after
        if now - self._moved_at < SHORTEST_PAUSE_SECONDS and not self.is_serving:
            return None
        lasting = (each for own in self._under_way.values() for each in own)
        latest = max((each.until for own in self._under_way.values() for each in own), default=NEVER)
        pauses = _joined(each for each in lasting if max(now - patience, latest - patience / 2) <= each.until)
        unusual = (each for each in pauses if not each.is_part_of_a_step or each.seconds >= job.stall_after)
        pause = min(unusual, key=lambda each: (each.cause.order, -each.since), default=None)
        if pause is None or hung_at >= max(self._moved_at, 0.0) or pause.seconds < SHORTEST_PAUSE_SECONDS / 2:
            return None
        return attempt.CurrentPause(
            errand=_encode(_label(pause.errand), pause), work=pause.work, seconds=now - pause.since
        )

    def _open(self) -> list[_Pause]:
        return _joined([*self._unsettled, *(each for own in self._under_way.values() for each in own)])

    def _counts(self, pause: _Pause, job: Job) -> bool:
        """Not a short wait for an idle rank, a hang, what all do to start, or an errand beside training."""
        since, until, half, covered = pause.since, pause.until, pause.seconds / 2, self._timeline.covered
        standstills = *self._standstills, (self._moved_at, math.inf)
        return (
            pause.seconds >= (SHORTEST_PAUSE_SECONDS if pause.work else job.stall_after)
            and not (pause.is_before_training and pause.rank_count >= job.world_size)
            and sum(max(min(until, b) - max(since, a), 0.0) for a, b in standstills) >= half
            and covered(since, until, _BEFORE_PAUSES) < half
            and (bool(pause.work) or covered(since, until, [Phase.HANG]) < job.stall_after / 2)
            and (not pause.is_part_of_a_step or covered(since, until, [Phase.LONG_WAIT]) >= half)
        )


def _decode(told: Iterable[peer.ErrandTime], offset: float, job: Job) -> Iterator[_Pause]:
    for each in list(told)[-MAX_ERRAND_TIMES:]:
        if -math.inf < each.since < each.until < math.inf:
            yield _Pause(
                Errand(short(each.errand.name), short(each.errand.line)),
                each.since + offset,
                each.until + offset,
                each.work if each.work in _WORKS else "",
                each.is_part_of_a_step,
                each.is_waiting,
                each.is_before_training,
                {number for number in each.errand.ranks[:MAX_ERRAND_RANKS] if number < job.world_size},
                min(each.errand.rank_count, job.world_size),
            )


def _joined(pauses: Iterable[_Pause]) -> list[_Pause]:
    """Ranks that are on one errand at once make one pause."""
    joined: list[_Pause] = []
    latest: dict[Errand, _Pause] = {}
    for each in sorted(pauses, key=lambda each: each.since):
        if (known := latest.get(each.errand)) and each.since < known.until:
            known.until, known.work = max(known.until, each.until), known.work or each.work
            known.rank_count += each.rank_count - len(known.ranks & each.ranks)
            known.ranks = _lowest(known.ranks | each.ranks)
        else:
            latest[each.errand] = dataclasses.replace(each)
            joined.append(latest[each.errand])
    return joined


def _lowest(ranks: set[int]) -> set[int]:
    return set(heapq.nsmallest(MAX_ERRAND_RANKS, ranks)) if len(ranks) > MAX_ERRAND_RANKS else ranks


def _label(errand: Errand) -> str:
    """Neither part can hold a newline."""
    return "\n".join(errand)


def _encode(label: str, who: _Pause | _Total) -> attempt.Errand:
    name, _, line = label.partition("\n")
    return attempt.Errand(
        name=name, line=line, ranks=sorted(who.ranks), rank_count=min(who.rank_count, 2**31)
    )
