"""What a job's logs can prove, alone or beside dumps."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from rankwatch.diagnosis.model.coverage import Coverage, Source
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.offline.logs import groups
from rankwatch.offline.logs.departures import is_explained, is_own_end
from rankwatch.offline.logs.records import Attempt


def beside_dumps(job: Job, attempt: Attempt, dumped: Collection[int]) -> Coverage:
    unproven = (n for n, log in attempt.ranks.items() if not (is_own_end(log, attempt) and is_explained(log)))
    return dataclasses.replace(
        job.coverage, excerpted=frozenset(job.ranks).difference(dumped), unproven_ends=frozenset(unproven)
    )


def of_logs_alone(job: Job, attempt: Attempt) -> Coverage:
    logs, ranks = attempt.ranks, frozenset(job.ranks)
    return dataclasses.replace(
        beside_dumps(job, attempt, ()),
        source=Source.LOGS,
        order=False,
        all_ranks=attempt.has_table,
        members=all(group.is_certain for group in groups.seen_groups(attempt, job.world_size)),
        call_sites=any(timeout.frames for log in logs.values() for timeout in log.timeouts),
        first_end=any(is_own_end(log, attempt) for log in logs.values()),
        unaccounted=ranks.difference(n for n, log in logs.items() if log.error or groups.is_waiting(log)),
        unplaced=ranks.difference(n for n, log in logs.items() if log.error or log.timeouts or log.statuses),
    )
