"""Notices where one rank waits on its GPU with no timing, as in messages, replays and functional collectives.

A delay that it takes over there looks like its own at the next collective that is timed.
"""

from __future__ import annotations

from rankwatch.diagnosis.model.snapshot import NEVER, Channel, Track

_LOOK_SECONDS = 1.0
# A track that is timed at all has a timing this often while it is in use.
_TIMED_WITHIN_SECONDS = 10.0


class UntimedTraffic:
    def __init__(self) -> None:
        self._timed_at: dict[Track, float] = {}
        self._started: dict[Track, int] = {}
        self._untimed: list[Channel] = []  # in use between the last two looks
        self._looked_at = NEVER

    def forget(self, channels: set[Channel]) -> None:
        self._timed_at = {track: at for track, at in self._timed_at.items() if track.channel not in channels}

    def may_delay(self, timed: Track, at: float) -> bool:
        """For each timing. A wait among the same members delays them all alike."""
        self._timed_at[timed] = at
        if at >= self._looked_at + _LOOK_SECONDS:
            tracks = [t for t in timed.rank.tracks if t.channel.is_nccl and len(t.channel.members) > 1]
            self._untimed = [
                track.channel
                for track in tracks
                if track.started > self._started.get(track, track.started)
                and self._timed_at.get(track, NEVER) < self._looked_at - _TIMED_WITHIN_SECONDS
            ]
            self._started, self._looked_at = {track: track.started for track in tracks}, at
        return any(channel.members != timed.channel.members for channel in self._untimed)
