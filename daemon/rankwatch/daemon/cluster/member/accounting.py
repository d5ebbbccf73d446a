"""Keeps a host's record of an attempt current: its own account, or its copy of the lead's."""

from __future__ import annotations

from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.evaluate.account import Account
from rankwatch.daemon.sources.progress import encode_intervals, host_progress, host_suspensions
from rankwatch.daemon.sources.recent_operations import recent_operations
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.daemon.sources.step_shares import HostSteps
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import NEVER
from rankwatch.history.attempts import Attempts
from rankwatch.history.clock import Now
from rankwatch.proto.v1.attempt_pb2 import Attempt, HostOperations

_PROGRESS_SECONDS = 0.5
_RECORD_SECONDS = 1.0
_OPERATIONS_SECONDS = 5.0


class Accounting:
    def __init__(self, run: HostRun, account: Account, attempts: Attempts) -> None:
        self._run = run
        self._account = account
        self._attempts = attempts
        self._key = ""
        self._steps = HostSteps()
        self._operations = HostOperations()
        self._has_told_of_the_end = False
        self._progress_at = self._recorded_at = self._operations_at = self._active_at = NEVER
        self._copied: Attempt | None = None
        self._copied_at = NEVER

    def take_progress(self, reporter: Reporter | None, ranks_have_ended: bool, now: float) -> None:
        """Before the lead hears that the ranks have ended."""
        is_end, self._has_told_of_the_end = ranks_have_ended > self._has_told_of_the_end, ranks_have_ended
        active_at = max((max(rank.active_at) for rank in self._run.job.watched_ranks()), default=NEVER)
        # A hang closes as soon as the ranks move, and a record from before that would read as frozen.
        if active_at > self._active_at + _RECORD_SECONDS:
            self._progress_at = self._recorded_at = NEVER
        self._active_at = active_at
        if is_end or now - self._progress_at >= _PROGRESS_SECONDS:
            self._progress_at, run = now, self._run
            told = host_progress([feed.progress for feed in run.feeds.values()], run.started_at, now)
            told.suspensions.extend(encode_intervals(host_suspensions(run.job, now)))
            self._steps.tell(
                told.step_shares, [each.steps for each in run.feeds.values()], run.job.world_size, now
            )
            self._account.take(told)
            self._account.note_suspensions([None], now)
            if reporter:
                reporter.add_progress(told)
        if is_end or now - self._operations_at >= _OPERATIONS_SECONDS:
            self.take_operations(reporter, now)

    def take_operations(self, reporter: Reporter | None, now: float) -> None:
        self._operations_at, self._operations = now, recent_operations(self._run.job, now)
        if reporter:
            reporter.operations = self._operations

    def has_news(self, reporter: Reporter) -> bool:
        return reporter.attempt is not self._copied

    def record(self, reporter: Reporter | None, now: Now, at_once: bool = False) -> None:
        run, leads = self._run, reporter.attempt if reporter else None
        is_due = at_once or leads is not self._copied or now.monotonic - self._recorded_at >= _RECORD_SECONDS
        if run.job.is_helper or run.is_rival or not is_due:
            return
        if run.is_resumed and is_gathering(run.job, now.monotonic):  # what is stored is the better until then
            return
        if leads is not self._copied:
            if leads is None and self._copied:
                self._account.go_on_from(self._copied, self._copied_at)
            self._copied, self._copied_at = leads, now.monotonic
        self._recorded_at = now.monotonic
        if self._key != run.incident_key:
            self._attempts.delete(self._key)
            self._key = run.incident_key
            # With a lead, what is stored is of the whole job, and what was carried over of this host alone.
            if (earlier := self._attempts.stored(self._key)) and (
                run.membership or not self._account.is_resumed
            ):
                self._account.go_on_from_stored(earlier, now)
        attempt = Attempt()
        attempt.CopyFrom(leads or self._account.attempt(now, run.ended_at is not None))
        # The lead's wall clock may be behind this host's.
        attempt.last_progress_at = max(attempt.last_progress_at, self._account.last_progress_at(now))
        attempt.run, attempt.job, attempt.launch = self._key, run.name, run.launch
        attempt.owner.CopyFrom(run.owner)
        if not any(each.host == self._operations.host for each in attempt.operations):
            attempt.operations.append(self._operations)
            attempt.operations[-1].origin = now.offset
        self._attempts.put(attempt)
