"""A bounded queue and a thread for each receiver, so that a slow one holds up no verdict and no other."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from rankwatch.history.notify.notice import Notice
from rankwatch.present.text import count

MAX_QUEUED = 100
RETRY_SECONDS = 1.0, 4.0, 15.0
MAX_RETRY_SECONDS = 30.0
CLOSE_SECONDS = 8.0

_RETRY_SECONDS_WHEN_CLOSING = 0.5


class NotDelivered(Exception):
    """The text says why, and never holds the URL or the command."""

    def __init__(self, why: str, may_pass: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(why)
        self.may_pass, self.retry_after = may_pass, retry_after


class Receiver(Protocol):
    name: str

    def send(self, notice: Notice) -> None:
        """Within a deadline of its own. Raises NotDelivered."""

    def cancel(self) -> None:
        """From another thread, so that nothing outlives this process."""


class Deliveries:
    def __init__(self, receivers: Iterable[Receiver], warn: Callable[[str], None]) -> None:
        self._queues = [_Queue(receiver, warn) for receiver in receivers]

    def submit(self, notice: Notice) -> None:
        for queue in self._queues:
            queue.submit(notice)

    def unsent(self) -> list[Notice]:
        """Those that a receiver still waits for, or did when this was closed."""
        return [notice for queue in self._queues for notice in queue.unsent()]

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Sends what it still can in that time."""
        deadline = time.monotonic() + seconds
        for queue in self._queues:
            queue.begin_closing()
        for queue in self._queues:
            queue.finish(deadline)


class _Queue:
    def __init__(self, receiver: Receiver, warn: Callable[[str], None]) -> None:
        self._receiver, self._warn = receiver, warn
        self._waiting: deque[Notice] = deque()
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._sending: Notice | None = None
        self._left_over: list[Notice] = []
        self._has_given_up = False
        self._lost = 0
        self._last_problem = ""
        self._thread = threading.Thread(target=self._run, name="rankwatch-notify", daemon=True)
        self._thread.start()

    def submit(self, notice: Notice) -> None:
        with self._changed:
            self._waiting.append(notice)
            if len(self._waiting) > MAX_QUEUED:
                self._waiting.remove(min(self._waiting, key=lambda n: n.incident.severity == "critical"))
                self._lost += 1
            self._changed.notify()

    def unsent(self) -> list[Notice]:
        with self._changed:
            return self._left_over or [*filter(None, [self._sending]), *self._waiting]

    def begin_closing(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()

    def finish(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        with self._changed:
            self._has_given_up = True
            self._left_over = self.unsent()
            lost = self._lost + len(self._left_over)
            self._waiting.clear()
        self._receiver.cancel()
        if lost:
            self._warn(f"{count(lost, 'notice')} did not reach {self._receiver.name}")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing.is_set())
                if not self._waiting:
                    return
                notice = self._sending = self._waiting.popleft()
            delivered = self._deliver(notice)
            with self._changed:
                self._sending = None
                self._lost += not delivered

    def _deliver(self, notice: Notice) -> bool:
        for pause in (*RETRY_SECONDS, None):
            problem = self._try(notice)
            if problem is None:
                self._last_problem = ""
                return True
            if self._has_given_up:
                break
            if str(problem) != self._last_problem:
                self._last_problem = str(problem)
                self._warn(f"cannot tell {self._receiver.name} of incident {notice.incident.id}: {problem}")
            if pause is None or not problem.may_pass:
                break
            if self._closing.wait(min(max(pause, problem.retry_after), MAX_RETRY_SECONDS)):
                time.sleep(_RETRY_SECONDS_WHEN_CLOSING)
        return False

    def _try(self, notice: Notice) -> NotDelivered | None:
        try:
            if self._has_given_up:
                return NotDelivered("there was no time left")
            self._receiver.send(notice)
        except NotDelivered as problem:
            return problem
        except Exception as error:  # its text may hold the URL
            return NotDelivered(type(error).__name__, may_pass=False)
        return None
