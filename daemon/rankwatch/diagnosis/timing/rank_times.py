"""Turns one rank's durations into timings, by adding how long it was busy in other channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

from rankwatch.diagnosis.model.snapshot import Channel, Track
from rankwatch.diagnosis.timing.collector import Row, TimedBlock, Timing, TimingCollector
from rankwatch.diagnosis.timing.rank_steps import HostEnd as HostEnd
from rankwatch.diagnosis.timing.rank_steps import RankSteps
from rankwatch.diagnosis.timing.untimed import UntimedTraffic
from rankwatch.proto.ring import WAITED

_RATE_SECONDS = 5.0


class RankTimes:
    def __init__(self, collector: TimingCollector) -> None:
        self.steps = RankSteps()
        self._collector = collector
        self._started_at: dict[Track, float] = {}  # of the last operation that a pause might have excused
        self._busy = 0.0
        self._busy_until = -math.inf
        self._busy_at_last: dict[Track, float] = {}
        # Seconds and operations, both fading, and the time of the last.
        self._recent: dict[Track, tuple[float, float, float]] = {}
        self._untimed = UntimedTraffic()

    def forget(self, channels: set[Channel]) -> None:
        self._untimed.forget(channels)
        self.steps.forget(channels)
        for by_track in (self._busy_at_last, self._recent, self._started_at):
            for track in [track for track in by_track if track.channel in channels]:
                del by_track[track]

    def on_host(self, ends: Sequence[HostEnd], blocks: Sequence[TimedBlock]) -> None:
        """The ends of one batch."""
        self.steps.on_host(ends, blocks)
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
            has_paused = each.track.rank.activity.has_paused_lately(each.operations.started_at[0])
            if has_paused or not self._collector.add_block(each):
                singles += ((each.track.channel, n, self._row(each, n), each.ended_at(n)) for n in each.left)
        for end, spent in zip(ends, elsewhere[taken:], strict=True):
            ended_at, began_at, track, sequence, step, signature, flags = end
            if track.rank.activity.suspensions and track.rank.activity.was_suspended(began_at, ended_at):
                continue  # its length says nothing of who came last
            blocking = flags & WAITED != 0
            excused = bool(signature.checkpoint_phase) or self._is_excused(track, began_at)
            number, seconds = track.rank.number, ended_at - began_at
            row = number, seconds, spent, blocking, step, signature, not blocking, 1, excused, 0.0, False
            singles.append((track.channel, sequence, row, ended_at))
        for single in sorted(singles, key=itemgetter(3)):
            self._collector.add(*single)

    def _is_excused(self, track: Track, started_at: float) -> bool:
        """Ask once for each operation, in order."""
        if not track.rank.activity.spells:
            return False
        previous_at = self._started_at.get(track, -math.inf)
        self._started_at[track] = max(started_at, previous_at)
        return track.rank.activity.excuses(started_at, previous_at)

    def _row(self, block: TimedBlock, sequence: int) -> Row:
        row, operations = block.row(sequence), block.operations
        is_excused = self._is_excused(block.track, operations.started_at[sequence - operations.first])
        return (*row[:-3], True, 0.0, False) if is_excused else row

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

    def on_device(self, track: Track, sequence: int, timing: Timing, at: float) -> None:
        """Not all operations are timed, so the time spent elsewhere is an estimate from those that are."""
        if track.rank.activity.was_suspended(at, at + timing.seconds):
            return
        self.steps.on_device(track, timing)
        spent, count, last_at = self._recent.get(track, (0.0, 0.0, at))
        fading = _decay(at - last_at)
        spent, count = spent * fading + timing.seconds * timing.weight, count * fading + timing.weight
        self._recent[track] = spent, count, at
        others = sum(
            s * _decay(at - when) for other, (s, _, when) in self._recent.items() if other is not track
        )
        excused = bool(timing.signature.checkpoint_phase) or self._is_excused(track, at)
        may_inherit = self._untimed.may_delay(track, sequence, timing.weight, at)
        timing = timing._replace(elsewhere=others / count, excused=excused, may_inherit=may_inherit)
        self._collector.add(track.channel, sequence, timing, at + timing.seconds)


def _decay(seconds: float) -> float:
    return math.exp(-max(seconds, 0.0) / _RATE_SECONDS)
