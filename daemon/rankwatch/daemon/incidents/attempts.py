"""The attempts that a sidecar keeps for jobs' reports, within its retention limits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from rankwatch.proto.v1.attempt_pb2 import Attempt

MAX_ATTEMPTS = 1_000
MAX_ATTEMPTS_WITH_OPERATIONS = 16  # that have ended
MAX_AGE_SECONDS = 30 * 24 * 3600
SAVE_SECONDS = 10.0
# A running attempt that has not been accounted for in this long has lost its sidecar.
_ABANDONED_SECONDS = 60.0

# Takes a run, and its attempt or None to delete it.
Save = Callable[[str, Attempt | None], None]


class Attempts:
    """An attempt is never changed once it is here, so other threads may read it."""

    def __init__(self, stored: Iterable[Attempt] = (), save: Save = lambda *_: None) -> None:
        self._attempts = {each.run: each for each in sorted(stored, key=lambda each: each.until)}
        self._stored = {run: each for run, each in self._attempts.items() if each.state == "running"}
        self.on_ended: Callable[[str], None] = lambda _: None
        self._save = save
        self._saved_until: dict[str, float] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._attempts.values())

    def get(self, run: str) -> Attempt | None:
        return self._attempts.get(run)

    def stored(self, run: str) -> Attempt | None:
        """As a sidecar before this one left it, if it was running."""
        return self._stored.get(run)

    def put(self, attempt: Attempt) -> None:
        run, before = attempt.run, self._attempts.pop(attempt.run, None)
        self._attempts[run] = attempt
        if attempt.state != "running":
            self._saved_until.pop(run, None)
            self._save(run, attempt)
            self.on_ended(run)
        elif attempt.until - self._saved_until.get(run, 0) >= SAVE_SECONDS:
            self._saved_until[run] = attempt.until
            self._save(run, attempt)
        if before is None or before.state != attempt.state:
            self.expire(attempt.until)

    def delete(self, run: str) -> None:
        self._saved_until.pop(run, None)
        self._stored.pop(run, None)
        if self._attempts.pop(run, None):
            self._save(run, None)

    def save_running(self) -> None:
        """The sidecar is about to stop."""
        for run in self._saved_until:
            self._save(run, self._attempts[run])

    def expire(self, wall_time: float) -> None:
        ended = 0
        for place, attempt in enumerate(reversed(list(self))):
            if place >= MAX_ATTEMPTS or wall_time - attempt.until > MAX_AGE_SECONDS:
                self.delete(attempt.run)
                continue
            kept = as_of(attempt, wall_time)
            ended += kept.state != "running"
            if ended > MAX_ATTEMPTS_WITH_OPERATIONS and kept.state != "running" and kept.operations:
                kept = _copy(kept)
                del kept.operations[:]
            if kept is not attempt:
                self._attempts[attempt.run] = kept
                self._save(attempt.run, kept)


def as_of(attempt: Attempt, wall_time: float) -> Attempt:
    if attempt.state != "running" or wall_time - attempt.until < _ABANDONED_SECONDS:
        return attempt
    abandoned = _copy(attempt)
    abandoned.state, abandoned.expecting = "unknown", ""
    return abandoned


def _copy(attempt: Attempt) -> Attempt:
    copy = Attempt()
    copy.CopyFrom(attempt)
    return copy
