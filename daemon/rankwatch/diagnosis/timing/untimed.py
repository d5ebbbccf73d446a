"""Notices where one rank waits on its GPU with no timing, as in messages, replays and functional collectives.

A delay that it takes over there looks like its own at the next collective that is timed.
"""

from __future__ import annotations

from typing import NamedTuple

from rankwatch.diagnosis.model.snapshot import NEVER, Channel, Track

_LOOK_SECONDS = 1.0
# A track that is timed at all has a timing this often while it is in use, unless the sample has missed it.
_TIMED_WITHIN_SECONDS = 10.0
# A sample hardly ever misses this many times as many operations in a row as it leaves out on average.
_MISSED_FACTOR = 8


class _LastTiming(NamedTuple):
    at: float = NEVER
    sequence: int = 0
    weight: int = 1


class UntimedTraffic:
    def __init__(self) -> None:
        self._timed: dict[Track, _LastTiming] = {}
        self._started: dict[Track, int] = {}
        self._untimed: list[Channel] = []  # in use between the last two looks
        self._looked_at = NEVER

    def forget(self, channels: set[Channel]) -> None:
        self._timed = {track: last for track, last in self._timed.items() if track.channel not in channels}

    def may_delay(self, timed: Track, sequence: int, weight: int, at: float) -> bool:
        """For each timing. A wait among the same members delays them all alike."""
        self._timed[timed] = _LastTiming(at, sequence, weight)
        if at >= self._looked_at + _LOOK_SECONDS:
            tracks = [t for t in timed.rank.tracks if t.channel.is_nccl and len(t.channel.members) > 1]
            self._untimed = [track.channel for track in tracks if self._is_untimed(track)]
            self._started, self._looked_at = {track: track.started for track in tracks}, at
        return any(channel.members != timed.channel.members for channel in self._untimed)

    def _is_untimed(self, track: Track) -> bool:
        """By the operations before the last look, since the timings of later ones may be on their way."""
        before = self._started.get(track, track.started)
        last = self._timed.get(track, _LastTiming(sequence=track.base))
        return (
            track.started > before
            and last.at < self._looked_at - _TIMED_WITHIN_SECONDS
            and before - last.sequence > _MISSED_FACTOR * (last.weight - 1)
        )
