"""Gathers the members' durations of each operation, until all are in."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from rankwatch.daemon.snapshot import Channel, Operation, Signature, Track

MAX_INCOMPLETE = 4_096  # for each channel
MAX_INCOMPLETE_AFAR = 64  # where some members report by way of other hosts, or not at all
MAX_UNSETTLED = 65_536

_RATE_SECONDS = 5.0


@dataclass(slots=True)
class Timing:
    """One rank's part in one operation."""

    rank: int
    seconds: float
    elsewhere: float  # spent in other channels since its previous operation on this one
    blocking: bool  # the rank did nothing else meanwhile
    step: int
    signature: Signature
    polled: bool = False  # its end was found by polling
    weight: int = 1  # the operations that it stands for


@dataclass(slots=True)
class Meeting:
    channel: Channel
    timings: list[Timing]
    ended_at: float


class Meetings:
    def __init__(self) -> None:
        self.complete: deque[Meeting] = deque(maxlen=MAX_UNSETTLED)
        self.copies: deque[tuple[Channel, int, Timing]] | None = None  # for the job's lead
        self._incomplete: defaultdict[Channel, dict[int, dict[int, Timing]]] = defaultdict(dict)

    def add(self, channel: Channel, sequence: int, timing: Timing, at: float) -> None:
        # The last to arrive could be any member, so all must be seen.
        if not channel.aligned:
            return
        if self.copies is not None:
            self.copies.append((channel, sequence, timing))
        waiting = self._incomplete[channel]
        timings = waiting.get(sequence)
        if timings is None:
            timings = waiting[sequence] = {}
            all_here = len(channel.tracks) == len(channel.members)
            if len(waiting) > (MAX_INCOMPLETE if all_here else MAX_INCOMPLETE_AFAR):
                del waiting[next(iter(waiting))]
        timings[timing.rank] = timing
        if len(timings) == len(channel.members):
            self.complete.append(Meeting(channel, list(waiting.pop(sequence).values()), at))


class RankTimes:
    """Turns one rank's durations into timings."""

    def __init__(self, meetings: Meetings, sampling_period: int) -> None:
        self._meetings = meetings
        self._period = max(sampling_period, 1)
        self._busy = 0.0
        self._busy_until = -math.inf
        self._busy_at_last: dict[Track, float] = {}
        # Seconds and samples, both fading, and the time of the last.
        self._recent: dict[Track, tuple[float, float, float]] = {}

    def on_host(self, operation: Operation, signature: Signature, seconds: float, blocking: bool) -> None:
        track, busy, busy_until = operation.track, self._busy, self._busy_until
        ended_at = operation.started_at + seconds
        elsewhere = busy - self._busy_at_last.get(track, busy)
        if ended_at > busy_until:
            self._busy = busy = busy + (
                seconds if operation.started_at > busy_until else ended_at - busy_until
            )
            self._busy_until = ended_at
        self._busy_at_last[track] = busy
        timing = Timing(
            track.rank.number, seconds, elsewhere, blocking, operation.step, signature, not blocking
        )
        self._meetings.add(track.channel, operation.sequence, timing, ended_at)

    def on_device(self, operation: Operation, signature: Signature, seconds: float, blocking: bool) -> None:
        """Most operations are not timed, so the time spent elsewhere is an estimate from those that are."""
        track, at = operation.track, operation.started_at
        spent, samples, last_at = self._recent.get(track, (0.0, 0.0, at))
        spent, samples = spent * _decay(at - last_at) + seconds, samples * _decay(at - last_at) + 1
        self._recent[track] = spent, samples, at
        others = sum(
            s * _decay(at - when) for other, (s, _, when) in self._recent.items() if other is not track
        )
        number = track.rank.number
        timing = Timing(
            number, seconds, others / samples, blocking, operation.step, signature, weight=self._period
        )
        self._meetings.add(track.channel, operation.sequence, timing, at)


def _decay(seconds: float) -> float:
    return math.exp(-max(seconds, 0.0) / _RATE_SECONDS)
