"""Which of a rank's operations a checkpoint or an expected wait has made late, or long."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from rankwatch.diagnosis.model.snapshot import Track

MAX_EXCUSES = 64
# A rank's next operation may come this long after the pause.
_KEPT_SECONDS = 60.0


@dataclass(eq=False)
class Excuse:
    since: float
    until: float
    covers_next: bool = False  # it has ended within its limit
    used_on: set[Track] = field(default_factory=set)


class Excuses:
    def __init__(self) -> None:
        self._excuses: deque[Excuse] = deque(maxlen=MAX_EXCUSES)

    def __bool__(self) -> bool:
        return bool(self._excuses)

    def add(self, excuse: Excuse) -> Excuse:
        self._excuses.append(excuse)
        return excuse

    def cover(self, track: Track, started_at: float) -> bool:
        """It started within one, or is the first on its track after one. Ask once for each, in order."""
        excuses = self._excuses
        while excuses and started_at - excuses[0].until > _KEPT_SECONDS:
            excuses.popleft()
        covered = False
        for each in reversed(excuses):
            if track in each.used_on:
                break
            if each.since <= started_at <= each.until:
                covered = True
            elif each.until < started_at:
                each.used_on.add(track)
                covered = covered or each.covers_next
        return covered
