"""Whether a server has become slower. A request is compared only with earlier ones of about its size."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import NamedTuple

from rankwatch.diagnosis.model.pace import SlowRequests

# Far more than for steps, since a server's load varies.
SLOWER_TO_BEGIN, SLOWER_TO_STAY = 2.5, 1.75
MAX_SIZES = 256
# Of one size: those that set its usual time, and the fewest that do.
_USUAL_REQUESTS, _FEWEST_USUAL = 64, 10
_RECENT_REQUESTS = 9
# Longer gaps between requests are idle time, which says nothing of how long it has been slow.
_LONGEST_GAP_SECONDS = 5.0


class Request(NamedTuple):
    ended_at: float
    seconds: float
    operations: int
    bytes: int


class RequestTimes:
    def __init__(self) -> None:
        self._usual: dict[tuple[int, int], deque[float]] = {}  # seconds for each operation
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_REQUESTS)  # usual and actual seconds
        self._ended_at = 0.0
        self.slowing: SlowRequests | None = None

    def add(self, request: Request) -> None:
        size = request.operations.bit_length(), (request.bytes // request.operations).bit_length()
        if size not in self._usual and len(self._usual) >= MAX_SIZES:
            return
        usual = self._usual.setdefault(size, deque(maxlen=_USUAL_REQUESTS))
        gap, self._ended_at = request.ended_at - self._ended_at, request.ended_at
        is_slow = False
        if len(usual) >= _FEWEST_USUAL and (before := median(usual) * request.operations) > 0:
            is_slow = request.seconds >= SLOWER_TO_STAY * before
            self._recent.append((before, request.seconds))
            self._judge(min(max(gap, 0.0), request.seconds + _LONGEST_GAP_SECONDS))
        if not is_slow and not self.slowing and len(usual) < _USUAL_REQUESTS:
            usual.append(request.seconds / request.operations)

    def _judge(self, seconds: float) -> None:
        recent, so_far = sorted(self._recent, key=lambda each: each[1] / each[0]), self.slowing
        before, now = recent[(len(recent) - 1) // 2]
        if now < (SLOWER_TO_STAY if so_far else SLOWER_TO_BEGIN) * before:
            self.slowing = None
            return
        so_far, (usual, actual) = so_far or SlowRequests(0, 0.0, 0.0, before, now), self._recent[-1]
        lost = so_far.lost_seconds + max(actual - usual, 0.0)
        self.slowing = SlowRequests(so_far.requests + 1, so_far.seconds + seconds, lost, before, now)
