"""Turns one rank's durations into timings, by adding how long it was busy in other channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

from rankwatch.daemon.model.snapshot import Channel, Operation, Signature, Track
from rankwatch.daemon.timing.collector import Row, TimedBlock, Timing, TimingCollector
from rankwatch.proto.ring import WAITED

_RATE_SECONDS = 5.0

# When it ended and began, its track, sequence number, step and signature, and its END's flags.
HostEnd = tuple[float, float, Track, int, int, Signature, int]


class RankTimes:
    def __init__(self, collector: TimingCollector, sampling_period: int) -> None:
        self._collector = collector
        self._period = max(sampling_period, 1)
        self._busy = 0.0
        self._busy_until = -math.inf
        self._busy_at_last: dict[Track, float] = {}
        # Seconds and samples, both fading, and the time of the last.
        self._recent: dict[Track, tuple[float, float, float]] = {}

    def forget(self, channels: set[Channel]) -> None:
        for by_track in (self._busy_at_last, self._recent):
            for track in [track for track in by_track if track.channel in channels]:
                del by_track[track]

    def on_host(self, ends: Sequence[HostEnd], blocks: Sequence[TimedBlock]) -> None:
        """The ends of one batch."""
        ended: list[float] = []
        began: list[float] = []
        tracks: list[Track] = []
        for each in blocks:
            ended += each.operations.ended_at
            began += each.operations.started_at
            tracks += [each.track] * len(each.seconds)
        for end in ends:
            ended.append(end[0])
            began.append(end[1])
            tracks.append(end[2])
        elsewhere, taken = self._spent_elsewhere(ended, began, tracks), 0
        singles: list[tuple[Channel, int, Row, float]] = []
        for each in blocks:
            each.elsewhere = elsewhere[taken : taken + len(each.seconds)]
            taken += len(each.seconds)
            if not self._collector.add_block(each):
                singles += ((each.track.channel, n, each.row(n), each.ended_at(n)) for n in each.left)
        for end, spent in zip(ends, elsewhere[taken:], strict=True):
            ended_at, began_at, track, sequence, step, signature, flags = end
            blocking = flags & WAITED != 0
            row = track.rank.number, ended_at - began_at, spent, blocking, step, signature, not blocking, 1
            singles.append((track.channel, sequence, row, ended_at))
        for single in sorted(singles, key=itemgetter(3)):
            self._collector.add(*single)

    def _spent_elsewhere(self, ended: list[float], began: list[float], tracks: list[Track]) -> list[float]:
        busy, busy_until, busy_at_last = self._busy, self._busy_until, self._busy_at_last
        elsewhere = [0.0] * len(ended)
        for at in sorted(range(len(ended)), key=ended.__getitem__):
            track, ended_at, began_at = tracks[at], ended[at], began[at]
            elsewhere[at] = busy - busy_at_last.get(track, busy)
            if ended_at > busy_until:
                busy += ended_at - (began_at if began_at > busy_until else busy_until)
                busy_until = ended_at
            busy_at_last[track] = busy
        self._busy, self._busy_until = busy, busy_until
        return elsewhere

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
        self._collector.add(track.channel, operation.sequence, timing, at)


def _decay(seconds: float) -> float:
    return math.exp(-max(seconds, 0.0) / _RATE_SECONDS)
