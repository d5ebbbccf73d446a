"""The attempts that a sidecar keeps for jobs' reports, within its retention limits."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from copy import deepcopy

from rankwatch.history.owners import Caller, of_the_commonest_owner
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
        self._stored = {
            run: each for run, each in self._attempts.items() if each.state in ("running", "unknown")
        }
        self.on_ended: Callable[[str], None] = lambda _: None
        self._save = save
        self._saved: dict[str, Attempt] = {}  # of those that are running

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._attempts.values())

    def get(self, run: str) -> Attempt | None:
        return self._attempts.get(run)

    def select(self, caller: Caller) -> list[Attempt]:
        return list(filter(caller.may_read, self))

    def stored(self, run: str) -> Attempt | None:
        """As a sidecar before this one left it, if that did not see its end."""
        return self._stored.get(run)

    def put(self, attempt: Attempt) -> None:
        run, before = attempt.run, self._attempts.pop(attempt.run, None)
        self._attempts[run] = attempt
        if attempt.state != "running":
            self._saved.pop(run, None)
            self._save(run, attempt)
            self.on_ended(run)
        elif _is_due(attempt, self._saved.get(run)):
            self._saved[run] = attempt
            self._save(run, attempt)
        if before is None or before.state != attempt.state:
            self._make_room()

    def delete(self, run: str) -> None:
        self._saved.pop(run, None)
        self._stored.pop(run, None)
        if self._attempts.pop(run, None):
            self._save(run, None)

    def save_running(self) -> None:
        """The sidecar is about to stop."""
        for run in self._saved:
            self._save(run, self._attempts[run])

    def abandon_all_but(self, running: Container[str]) -> None:
        for attempt in [each for each in self if each.state == "running" and each.run not in running]:
            self._saved.pop(attempt.run, None)
            self._replace(_abandoned(attempt))

    def expire(self, wall_time: float) -> None:
        for attempt in [each for each in self._ended() if wall_time - each.until > MAX_AGE_SECONDS]:
            self.delete(attempt.run)

    def _ended(self) -> list[Attempt]:
        return [each for each in self if each.state != "running"]

    def _make_room(self) -> None:
        while len(self._attempts) > MAX_ATTEMPTS and (ended := self._ended()):
            self.delete(of_the_commonest_owner(ended)[0].run)
        traced = [each for each in self._ended() if each.operations]
        while len(traced) > MAX_ATTEMPTS_WITH_OPERATIONS:
            traced.remove(oldest := of_the_commonest_owner(traced)[0])
            kept = deepcopy(oldest)
            del kept.operations[:]
            self._replace(kept)

    def _replace(self, attempt: Attempt) -> None:
        self._attempts[attempt.run] = attempt
        self._save(attempt.run, attempt)


def has_grown(saved_seconds: float, seconds: float) -> bool:
    """By enough to be saved at once, so that a kill loses little of it, and a long hang costs few writes."""
    return seconds - saved_seconds >= max(1.0, 0.05 * saved_seconds)


def _is_due(attempt: Attempt, saved: Attempt | None) -> bool:
    if saved is None or abs(attempt.until - saved.until) >= SAVE_SECONDS:
        return True
    return has_grown(saved.split.hangs, attempt.split.hangs)


def as_of(attempt: Attempt, wall_time: float) -> Attempt:
    """For a reader of the store, who cannot tell whether a sidecar still accounts for it."""
    is_current = attempt.state != "running" or wall_time - attempt.until < _ABANDONED_SECONDS
    return attempt if is_current else _abandoned(attempt)


def _abandoned(attempt: Attempt) -> Attempt:
    abandoned = deepcopy(attempt)
    abandoned.state, abandoned.expecting, abandoned.suspended = "unknown", "", False
    abandoned.ClearField("pause")
    return abandoned
