"""When a job made each of its steps, in a bounded number of spans. A long step keeps a span of its own."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_SPANS = 256
LONG_STEP_SECONDS = 1.0  # shorter ones are joined until they make up this much
# Steps that are reported together held a pause if they took this many times as long as usual.
_PAUSED = 3.0


class StepSpan(NamedTuple):
    """Steps in a row, with all their pauses."""

    until: float
    step: int  # those finished by then
    steps: int
    seconds: float
    longest: float  # of one step, or 0 if not known

    def joined(self, later: StepSpan) -> StepSpan:
        return later._replace(
            steps=self.steps + later.steps,
            seconds=self.seconds + later.seconds,
            longest=max(self.longest, later.longest),
        )


class StepSpans:
    def __init__(self) -> None:
        self.items: list[StepSpan] = []
        self._step, self._at = 0, math.inf

    def add(self, step: int, at: float, usual_seconds: float) -> None:
        """`step` steps were finished at that time."""
        steps, seconds = step - self._step, at - self._at
        if self._at < math.inf:
            if steps <= 0 or seconds <= 0:
                return
            # Steps without operations have no times of their own, so a pause is taken to be in the first.
            rest = (steps - 1) * usual_seconds
            if rest and seconds - rest >= LONG_STEP_SECONDS and seconds >= _PAUSED * steps * usual_seconds:
                self._append(StepSpan(at - rest, self._step + 1, 1, seconds - rest, seconds - rest))
                steps, seconds = steps - 1, rest
            self._append(StepSpan(at, step, steps, seconds, seconds / steps))
        self._step, self._at = step, at

    def _append(self, span: StepSpan) -> None:
        if self.items and max(self.items[-1].seconds, span.seconds) < LONG_STEP_SECONDS:
            span = self.items.pop().joined(span)
        self.items.append(span)
        if len(self.items) > MAX_SPANS:
            self.items = thinned(self.items, 7 * MAX_SPANS // 8)


def thinned(spans: Sequence[StepSpan], limit: int) -> list[StepSpan]:
    """Joins the neighbours that differ least, so that each step stays near the time at which it was made."""
    kept = list(spans)
    while len(kept) > limit:
        errors = [_error(*pair) for pair in itertools.pairwise(kept)]
        count = min(len(kept) - limit, len(kept) // 8 + 1)
        chosen = set(heapq.nsmallest(count, range(len(errors)), key=errors.__getitem__))
        spans, kept, is_joined = kept, kept[:1], False
        for index, span in enumerate(spans[1:]):
            is_joined = index in chosen and not is_joined
            kept.append(kept.pop().joined(span) if is_joined else span)
    return kept


def _error(first: StepSpan, second: StepSpan) -> float:
    """The area by which joining them moves the curve of steps over time. Any time between them adds to it."""
    between = abs(second.until - second.seconds - first.until)
    area = abs(first.seconds * second.steps - second.seconds * first.steps)
    return area + between * (first.steps + second.steps)
