"""Gathers the members' durations of each operation, until all are in."""

from __future__ import annotations

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from rankwatch.daemon.snapshot import Channel, Operation, Signature, Track
from rankwatch.proto.ring import WAITED

MAX_INCOMPLETE = 4_096  # for each channel
MAX_INCOMPLETE_AFAR = 64  # where some members report by way of other hosts, or not at all
MAX_UNSETTLED = 65_536

_RATE_SECONDS = 5.0
_BRIEF_SECONDS = 0.001
_UNSAMPLED = 25  # meetings between two checks
_LONGEST_PERIOD = 32
_SECONDS, _BLOCKING = itemgetter(1), itemgetter(3)


class Timing(NamedTuple):
    """One rank's part in one operation."""

    rank: int
    seconds: float
    elsewhere: float  # spent in other channels since its previous operation on this one
    blocking: bool  # the rank did nothing else meanwhile
    step: int
    signature: Signature
    polled: bool = False  # its end was found by polling
    weight: int = 1  # the operations that it stands for


# A Timing's fields. A plain tuple takes a tenth of the time to make, and most are never looked at.
Row = tuple[int, float, float, bool, int, Signature, bool, int]
# When it ended and began, its track, sequence number, step and signature, and its END's flags.
HostEnd = tuple[float, float, Track, int, int, Signature, int]


@dataclass(slots=True)
class Meeting:
    channel: Channel
    timings: list[Timing]


class Meetings:
    def __init__(self) -> None:
        self.copies: deque[tuple[Channel, int, Timing]] | None = None  # for the job's lead
        self._complete: deque[tuple[float, Channel, dict[int, Row]]] = deque(maxlen=MAX_UNSETTLED)
        self._incomplete: defaultdict[Channel, dict[int, dict[int, Row]]] = defaultdict(dict)

    def add(self, channel: Channel, sequence: int, timing: Row, at: float) -> None:
        # The last to arrive could be any member, so all must be seen.
        if not channel.aligned:
            return
        if self.copies is not None:
            self.copies.append((channel, sequence, Timing._make(timing)))
        waiting = self._incomplete[channel]
        timings = waiting.get(sequence)
        if timings is None:
            timings = waiting[sequence] = {}
            if len(waiting) > MAX_INCOMPLETE_AFAR:
                _make_room(channel, waiting)
        timings[timing[0]] = timing
        if len(timings) == len(channel.members):
            self._complete.append((at, channel, waiting.pop(sequence)))

    def take_complete(self) -> Iterator[tuple[Meeting, int]]:
        """Each with the number that it stands for. Of very many, the brief ones are sampled."""
        complete = sorted(self._complete, key=itemgetter(0))
        self._complete.clear()
        period = min(len(complete) // _UNSAMPLED + 1, _LONGEST_PERIOD)
        for _, channel, by_rank in complete:
            rows = by_rank.values()
            brief = period > 1 and max(map(_SECONDS, rows)) < _BRIEF_SECONDS and all(map(_BLOCKING, rows))
            if not brief or random.random() * period < 1:
                yield Meeting(channel, list(map(Timing._make, rows))), period if brief else 1


def _make_room(channel: Channel, waiting: dict[int, dict[int, Row]]) -> None:
    if len(waiting) > MAX_INCOMPLETE or len(channel.tracks) != len(channel.members):
        del waiting[next(iter(waiting))]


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

    def on_host(self, ends: list[HostEnd]) -> None:
        busy, busy_until, busy_at_last, add = (
            self._busy,
            self._busy_until,
            self._busy_at_last,
            self._meetings.add,
        )
        for ended_at, began, track, sequence, step, signature, flags in sorted(ends, key=itemgetter(0)):
            elsewhere = busy - busy_at_last.get(track, busy)
            if ended_at > busy_until:
                busy += ended_at - (began if began > busy_until else busy_until)
                busy_until = ended_at
            busy_at_last[track] = busy
            blocking = flags & WAITED != 0
            row = track.rank.number, ended_at - began, elsewhere, blocking, step, signature, not blocking, 1
            add(track.channel, sequence, row, ended_at)
        self._busy, self._busy_until = busy, busy_until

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
