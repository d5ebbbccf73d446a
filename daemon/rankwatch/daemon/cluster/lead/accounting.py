"""Gives the hosts of a job the lead's account of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.cluster.lead.publisher import MAX_HOSTS_WITH_WHOLE_COPIES
from rankwatch.daemon.evaluate.account import Account
from rankwatch.diagnosis.model.snapshot import NEVER
from rankwatch.history.attempts import SAVE_SECONDS, Attempts
from rankwatch.history.clock import Now
from rankwatch.history.documents import make_printable
from rankwatch.history.report_format import is_sound
from rankwatch.proto.v1.attempt_pb2 import Attempt, HostOperations

# Of a larger job, only the lead has the operations of all hosts, and of this many at most.
MAX_HOSTS_WITH_ALL_OPERATIONS = 8
MAX_HOSTS_IN_A_TRACE = 1_024
_CUT_LENGTH = 8
_RANKS_ACCOUNTED_PER_SECOND = 2_000
_OPERATIONS_SECONDS = 5.0


class LeadAccounting:
    def __init__(self, led: LedJob, account: Account, attempts: Attempts) -> None:
        self._led = led
        self._account = account
        self._attempts = attempts
        self._published_at = self._read_at = NEVER
        self._operations: list[HostOperations] = []

    def publish(self, now: Now, has_ended: bool = False) -> None:
        led, at = self._led, now.monotonic
        period = min(max(1.0, led.job.world_size / _RANKS_ACCOUNTED_PER_SECOND), SAVE_SECONDS / 2)
        if led.job.is_helper or not (has_ended or at - self._published_at >= period):
            return
        if self._published_at == NEVER and not self._take_over(now, has_ended):
            return
        if led.has_all_hosts(at):
            self._account.note_suspensions(led.hosts, at)
        self._published_at = at
        if has_ended or at - self._read_at >= _OPERATIONS_SECONDS * period:
            self._read_at, self._operations = at, list(self._read_operations(now))
        attempt = self._account.attempt(now, has_ended)
        attempt.watched_ranks = max(attempt.watched_ranks, led.watched_ranks)
        copy = Attempt(mirrored=True)
        copy.MergeFrom(attempt)
        attempt.operations.extend(self._operations)
        if has_ended and len(led.hosts) <= MAX_HOSTS_WITH_ALL_OPERATIONS:
            copy.operations.extend(self._operations)
        if len(led.hosts) > MAX_HOSTS_WITH_WHOLE_COPIES:
            del (
                copy.lost_to_ranks[_CUT_LENGTH:],
                copy.lost_to_hosts[_CUT_LENGTH:],
                copy.step_times[:-_CUT_LENGTH],
                copy.pauses[_CUT_LENGTH:],
                copy.learnt_waits[:-_CUT_LENGTH],
            )
        data = copy.SerializeToString()
        for host in led.hosts.values():
            host.attempt = attempt.SerializeToString() if host.is_own else data
        if not any(host.is_own for host in led.hosts.values()):
            self._attempts.put(attempt)

    def _take_over(self, now: Now, has_ended: bool) -> bool:
        """False while hosts are coming back, and what an earlier lead has stored is still the better."""
        if (earlier := self._attempts.stored(self._led.id)) is None:
            return True
        if not (has_ended or self._led.has_all_hosts(now.monotonic)):
            return False
        if not self._account.is_resumed:
            self._account.go_on_from_stored(earlier, now)
        return True

    def _read_operations(self, now: Now) -> Iterator[HostOperations]:
        hosts = list(self._led.examined.values())
        for host in hosts[:: -(-len(hosts) // MAX_HOSTS_IN_A_TRACE) or 1]:
            with contextlib.suppress(DecodeError):
                operations = HostOperations.FromString(host.operations)
                operations.origin = now.offset + host.offset
                if operations.ranks and is_sound(operations):
                    make_printable(operations, 2 * MAX_NAME_CHARS)
                    yield operations
