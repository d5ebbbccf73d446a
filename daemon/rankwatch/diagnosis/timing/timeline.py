"""The spells of all a job's ranks, and its hangs. Those that overlap count once."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rankwatch.diagnosis.model.activity import Phase

# Past this many, the older half is added up, and what comes later for that time is left out.
MAX_STRETCHES = 512
MAX_LABELS = 64
MAX_CULPRITS = 64  # of one hang
OTHER_LABELS = "(others)"
LEAST_LOSS_SECONDS = 0.01  # that is charged to a rank or a host
MAX_SUSPENSIONS = 64
HANGS = Phase.HANG, Phase.LONG_WAIT
NOT_STEPPING = Phase.SUSPENDED, Phase.EXPECTED, Phase.CHECKPOINT, Phase.PAUSE, *HANGS
_MERGED_WITH_LAST = 8
_RECENT_STRETCHES = 32
_AROUND_A_PAUSE_SECONDS = 2.0
_SHORTEST_SUSPENSION = 0.2
# An incident opens a moment after the time as of which its ranks are judged.
_HANG_NOTED_SECONDS = 1.0


class Cause(NamedTuple):
    phase: Phase
    label: str = ""
    culprits: tuple[int, ...] = ()
    order: tuple[int, ...] = ()  # among those of its phase

    def precedence(self) -> tuple[object, ...]:
        return self.phase, not self.culprits, self.order


class Stretch(NamedTuple):
    since: float
    until: float
    cause: Cause


class Hang(NamedTuple):
    until: float
    seconds: float  # that count as a hang in the job's report
    is_whole: bool  # its beginning has not been added up


class Timeline:
    def __init__(self, counted_from: float = -math.inf) -> None:
        self.provisional: list[Stretch] = []  # they count until they are replaced
        self._stretches: list[Stretch] = []
        self._added_up_until = counted_from
        self._totals: defaultdict[Cause, float] = defaultdict(float)
        self._labels = {""}
        self._suspensions: list[tuple[float, float]] = []
        self._suspended_before_them = 0.0

    def suspend(self, since: float, until: float) -> None:
        """In order. Those that are known may come again."""
        since = max(since, self._suspensions[-1][1]) if self._suspensions else since
        if until - since >= _SHORTEST_SUSPENSION:
            self.add(Cause(Phase.SUSPENDED), since, until)
            self._suspensions.append((since, until))
        if len(self._suspensions) > MAX_SUSPENSIONS:
            since, until = self._suspensions.pop(0)
            self._suspended_before_them += until - since

    def running_time(self, at: float) -> float:
        """On a clock that stands still while the job is suspended."""
        suspended = sum(min(at, until) - since for since, until in self._suspensions if since < at)
        return at - self._suspended_before_them - suspended

    def earlier(self, at: float, running_seconds: float) -> float:
        found = at - running_seconds
        for since, until in reversed(self._suspensions):
            found -= min(until, at) - since if since < at and found < until else 0.0
        return found

    def hang_at(self, at: float, due_to: Collection[int | None]) -> Hang | None:
        """One that is charged to any of these ranks. None among them stands for nobody."""
        hangs = (each for each in self._stretches if each.cause.phase in HANGS)
        own = (each for each in hangs if any(number in due_to for number in each.cause.culprits or [None]))
        since, until = math.inf, -math.inf
        for each in sorted(own):
            if each.since > until >= at:
                break
            since, until = since if each.since <= until else each.since, max(until, each.until)
        if not since <= at <= until + _HANG_NOTED_SECONDS:
            return None
        excused = self.covered(since, until, [phase for phase in Phase if phase < Phase.HANG])
        return Hang(until, until - since - excused, since > self._added_up_until)

    def count_from(self, at: float) -> None:
        self._add_up(max(at, self._added_up_until))
        self._totals.clear()

    def add(self, cause: Cause, since: float, until: float) -> Cause:
        """One that is still going on is added again as it grows. Gives the cause under which it counts."""
        since, stretches = max(since, self._added_up_until), self._stretches
        if cause.label not in self._labels and len(self._labels) > MAX_LABELS:
            cause = cause._replace(label=OTHER_LABELS)
        if not -math.inf < since < until < math.inf:
            return cause
        self._labels.add(cause.label)
        for at in reversed(range(len(stretches))[-_MERGED_WITH_LAST:]):
            known = stretches[at]
            if known.cause == cause and since <= known.until and known.since <= until:
                since, until = min(since, known.since), max(until, known.until)
                del stretches[at]
        stretches.append(Stretch(since, until, cause))
        if len(stretches) > MAX_STRETCHES:
            self._add_up(sorted(each.until for each in stretches)[MAX_STRETCHES // 2])
        return cause

    def drop_explained_waits(self) -> None:
        """A wait for a pause outlasts it by a moment, which is no hang."""

        def is_explained(each: Stretch) -> bool:
            paused = self.covered(each.since, each.until, [Phase.PAUSE])
            return paused > 0 and each.until - each.since - paused < _AROUND_A_PAUSE_SECONDS

        waits = (each for each in self._stretches[-_RECENT_STRETCHES:] if each.cause.phase is Phase.LONG_WAIT)
        explained = set(filter(is_explained, waits))
        self._stretches = [each for each in self._stretches if each not in explained]

    def seconds(self, since: float, until: float, more: Iterable[Stretch] = ()) -> dict[Cause, float]:
        """Of the whole job, which ran between these times. `more` count as if they had been added."""
        totals = _by_cause(
            [*self._stretches, *self.provisional, *more], max(since, self._added_up_until), until
        )
        for cause, seconds in self._totals.items():
            totals[cause] += seconds
        return totals

    def covered(self, since: float, until: float, phases: Collection[Phase]) -> float:
        chosen = [
            each
            for each in (*self._stretches, *self.provisional)
            if each.until > since and each.cause.phase in phases
        ]
        return sum(_by_cause(chosen, since, until).values())

    def label_since(self, time: float) -> str:
        """Of an expected wait that has gone on past that time."""
        lasting = (each.cause for each in reversed(self._stretches) if each.until > time)
        return next((cause.label for cause in lasting if cause.phase is Phase.EXPECTED), "")

    def _add_up(self, until: float) -> None:
        for cause, seconds in _by_cause(self._stretches, self._added_up_until, until).items():
            self._totals[cause] += seconds
        self._stretches = [each for each in self._stretches if each.until > until]
        self._added_up_until = until


def _by_cause(stretches: Iterable[Stretch], since: float, until: float) -> defaultdict[Cause, float]:
    edges: list[tuple[float, int, Cause]] = []
    for each in stretches:
        if (begins := max(each.since, since)) < (ends := min(each.until, until)):
            edges += (begins, 1, each.cause), (ends, -1, each.cause)
    totals: defaultdict[Cause, float] = defaultdict(float)
    under_way: Counter[Cause] = Counter()
    for (at, change, cause), (next_at, _, _) in itertools.pairwise(sorted(edges)):
        under_way += Counter({cause: change})  # which drops those at 0
        if under_way:
            totals[min(under_way, key=Cause.precedence)] += next_at - at
    return totals
