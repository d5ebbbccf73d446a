"""A job's step time, and whether it has risen. Medians of stretches keep a pause from counting."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Generic, NamedTuple, TypeVar

from rankwatch.diagnosis.model.activity import Phase
from rankwatch.diagnosis.model.pace import ChannelName, Slowing
from rankwatch.diagnosis.timing.step_spans import StepSpans
from rankwatch.diagnosis.timing.timeline import NOT_STEPPING, Timeline

SLOWER_TO_BEGIN, SLOWER_TO_STAY = 1.3, 1.15
MAX_POINTS = 256
_STRETCH_SECONDS = 1.0
# Of a pace, before another is compared with it.
_FEWEST_STRETCHES, _FEWEST_STEPS = 5, 10
_RECENT_STRETCHES, _JUDGED_STRETCHES = 9, 31

_Item = TypeVar("_Item")
# Seconds spent moving data, by channel and op.
Transfers = Mapping[tuple[ChannelName, str], float]


class Mark(NamedTuple):
    steps: int
    at: float


class EvenSample(Generic[_Item]):
    """Of a series of any length."""

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self._seen, self._stride = 0, 1

    def add(self, item: _Item) -> None:
        if self._seen % self._stride == 0:
            self.items.append(item)
        self._seen += 1
        if len(self.items) > MAX_POINTS:
            self.items, self._stride = self.items[::2], 2 * self._stride


@dataclass
class _SlowRun:
    since_step: int
    before: float
    transfers: Transfers  # as it began
    steps: int = 0
    seconds: float = 0.0
    slow_until: tuple[int, float] = (0, 0.0)  # those two, as of its last slow stretch
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_JUDGED_STRETCHES))


class StepTimes:
    def __init__(self, timeline: Timeline) -> None:
        self.marks: EvenSample[Mark] = EvenSample()
        self.last: Mark | None = None  # where the open stretch began
        self.spans = StepSpans()
        self._timeline = timeline
        self._all: EvenSample[float] = EvenSample()
        self._usual: EvenSample[float] = EvenSample()
        self._recent: deque[float] = deque(maxlen=_RECENT_STRETCHES)
        self._run: _SlowRun | None = None
        self._transfers: Transfers = {}  # when the open stretch began
        self._first_transfers: Transfers = {}

    @property
    def median_seconds(self) -> float:
        return median(self._all.items or [0.0])

    @property
    def recent_seconds(self) -> float:
        return median(self._recent or [0.0])

    def add(self, mark: Mark, transfers: Transfers) -> None:
        self.spans.add(mark.steps, mark.at, self.recent_seconds)
        last = self.last
        if last and (mark.steps <= last.steps or mark.at - last.at < _STRETCH_SECONDS):
            return
        self.last = mark
        self.marks.add(mark)
        if last is None:
            self._first_transfers = dict(transfers)
        else:
            seconds = mark.at - last.at - self._timeline.covered(last.at, mark.at, NOT_STEPPING)
            self._add_stretch(last, mark, max(seconds, 0.0) / (mark.steps - last.steps))
        self._transfers = dict(transfers)

    def slowing(self) -> Slowing | None:
        run, first = self._run, self.marks.items[:1]
        # A pause that nothing has explained makes one slow stretch, however long it is.
        if run is None or self.last is None or len(run.step_seconds) < _FEWEST_STRETCHES:
            return None
        steps_before, steps_since = run.since_step - first[0].steps, self.last.steps - run.since_step
        rises = {
            key: (seconds - run.transfers.get(key, 0)) / steps_since
            - (run.transfers.get(key, 0) - self._first_transfers.get(key, 0)) / steps_before
            for key, seconds in self._transfers.items()
        }
        worst, now = max(rises, key=rises.__getitem__, default=None), median(run.step_seconds)
        # Groups run side by side, so a step is held up by about the worst of each sort.
        by_sort: dict[object, float] = {}
        for (channel, op), rise in rises.items():
            sort = op, channel.size
            by_sort[sort] = max(rise, by_sort.get(sort, 0.0))
        inside = min(sum(by_sort.values()), now - run.before)
        steps, seconds = run.slow_until
        return Slowing(
            run.since_step,
            steps,
            run.before,
            now,
            inside,
            worst,
            seconds / steps - run.before,
            steps < run.steps,
        )

    def _add_stretch(self, first: Mark, last: Mark, step_seconds: float) -> None:
        if not step_seconds:
            return
        self._all.add(step_seconds)
        self._recent.append(step_seconds)
        if self._timeline.covered(first.at, last.at, (Phase.BACKGROUND_CHECKPOINT,)):
            return
        usual = self._usual.items
        is_known = (
            len(usual) >= _FEWEST_STRETCHES and first.steps - self.marks.items[0].steps >= _FEWEST_STEPS
        )
        if self._run is None and is_known and step_seconds >= SLOWER_TO_BEGIN * median(usual):
            self._run = _SlowRun(first.steps, median(usual), self._transfers)
        if (run := self._run) is None:
            self._usual.add(step_seconds)
            return
        run.steps += last.steps - first.steps
        # One pause within it counts no more than the stretches around it.
        run.step_seconds.append(step_seconds)
        run.seconds += (last.steps - first.steps) * min(step_seconds, 2 * median(run.step_seconds))
        if step_seconds >= SLOWER_TO_STAY * run.before:
            run.slow_until = run.steps, run.seconds
        latest = list(run.step_seconds)[-_RECENT_STRETCHES:]
        if 2 * sum(each < SLOWER_TO_STAY * run.before for each in latest) >= len(latest):
            self._run = None
