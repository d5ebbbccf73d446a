"""Sends the notices of one `rankwatch run`. The sidecar, which other jobs share, never learns where to."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from rankwatch.cli.log import say
from rankwatch.client import SidecarUnavailable
from rankwatch.history.notify.command import NOTIFY_VARIABLES
from rankwatch.history.notify.delivery import Deliveries, Receiver
from rankwatch.history.notify.notice import Notice
from rankwatch.history.notify.notifier import Notifier
from rankwatch.history.notify.sender import LocalRanks, launcher_sends
from rankwatch.proto.v1.query_pb2 import Incident, Job


def hide_notify_variables() -> None:
    """From every process that this one starts."""
    for name in NOTIFY_VARIABLES:
        os.environ.pop(name, None)


class JobNotifier:
    def __init__(self, receivers: Sequence[Receiver], list_jobs: Callable[[], list[Job]]) -> None:
        self._is_on = bool(receivers)
        self._list_jobs = list_jobs
        self._jobs: list[Job] = []
        self._may_ask = True
        self._deliveries = Deliveries(receivers, lambda problem: say(f"warning: {problem}"))
        self._notifier = Notifier(self._send)

    def take(self, newest_first: Sequence[Incident]) -> None:
        if self._is_on:
            self._may_ask = True
            for incident in reversed(newest_first):
                self._notifier.take(incident, time.monotonic())

    def close(self) -> None:
        self._deliveries.close()

    def _send(self, notice: Notice) -> None:
        if self._may_ask:  # once for each batch, as a frozen sidecar takes seconds to fail
            self._may_ask = False
            with contextlib.suppress(SidecarUnavailable):
                self._jobs = self._list_jobs() or self._jobs
        incident = notice.incident
        same_run = [job for job in self._jobs if job.run == incident.run]
        # An incident that this host found by itself, with its lead silent, has a run of its own.
        jobs = same_run or [job for job in self._jobs if job.name == incident.job][-1:]
        ranks = {rank.placement.rank for job in jobs for rank in job.ranks}
        local = LocalRanks(ranks, jobs[0].world_size) if jobs else None
        if launcher_sends(incident, local, incident.mirrored or any(job.lead for job in same_run)):
            self._deliveries.submit(notice)
