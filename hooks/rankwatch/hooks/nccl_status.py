"""Follows synchronous NCCL collectives, which return no Work, through Flight Recorder's status.

The status is the number of the last operation that the watchdog retired. Sends and receives have numbers of
their own and write them into the same place, so a value counts only if no message can have written it.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from rankwatch.hooks import torch_internals
from rankwatch.hooks.warn import optional_feature

MAX_MESSAGES = 16_384

_READ_SECONDS = 0.04
# The watchdog writes a status well within this time of setting the result.
_WRITE_SECONDS = 1.0


class _Dump:
    """One dump serves all backends."""

    def __init__(self) -> None:
        self.read_at = 0.0
        self._by_uid: dict[str, Any] = {}

    def last_retired(self, uid: str) -> int | None:
        if (now := monotonic()) - self.read_at >= _READ_SECONDS:
            self.read_at, self._by_uid = now, {}
            with optional_feature("the ends of synchronous NCCL collectives"):
                self._by_uid = json.loads(torch_internals.nccl_status_json())["pg_status"]
        status = self._by_uid.get(uid)
        return int(status["last_completed_collective"]) if status else None


_DUMP = _Dump()


class Status:
    """Of one backend. Numbers are the backend's own."""

    def __init__(self, uid: str, watched_from_start: bool) -> None:
        self.issued = self.finished = 0  # the highest collectives
        # A message begins after all that is on the current stream, where a synchronous collective runs.
        self.passed_by_a_message = 0
        self._uid = uid
        self._counts_messages = watched_from_start
        self._messages_issued = 0
        self._messages: deque[tuple[int, int, Any]] = deque(maxlen=MAX_MESSAGES)
        self._retired_at: dict[int, float] = {}  # messages that may have written the status
        self._doubtful = 0  # the status, while it may be a message's
        self._missing_at = self._overwritten_at = 0.0

    @property
    def last_message(self) -> int:
        return self._messages_issued if self._counts_messages else 0

    def add_message(self, result: Any) -> int:
        self._messages_issued += 1
        self._messages.append((self._messages_issued, self.issued, result))
        return self.last_message

    def read(self, has_failed: Callable[[], bool]) -> None:
        # In this order: a result is set before its status is written, and an error before either.
        last = _DUMP.last_retired(self._uid)
        now = monotonic()
        self._sweep_messages(now)
        failed = has_failed()
        if last is None:
            self._missing_at = _DUMP.read_at
        elif last in self._retired_at or (self._messages_issued and not self._counts_messages):
            if last != self._doubtful:
                self._doubtful, self._overwritten_at = last, now
        elif not failed:  # in some error modes it advances on failed work
            self._doubtful, self.finished = 0, max(self.finished, last)
        self._retired_at = {
            n: at for n, at in self._retired_at.items() if n == last or now - at < _WRITE_SECONDS
        }

    def is_missing(self, issued_at: float) -> bool:
        """Flight Recorder is off."""
        return self._missing_at > issued_at + _READ_SECONDS

    def may_hide(self, number: int, issued_at: float) -> bool:
        """The collective may have been retired unseen: before a message was, or under the same number."""
        return self._overwritten_at > issued_at or number <= self._doubtful <= self.issued

    def _sweep_messages(self, now: float) -> None:
        for _ in range(len(self._messages)):
            message = number, collectives_before, result = self._messages.popleft()
            if not result.done():
                self._messages.append(message)
                continue
            self._retired_at[number] = now
            if not int(result.value()):
                self.passed_by_a_message = max(self.passed_by_a_message, collectives_before)
