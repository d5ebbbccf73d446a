"""Holds a finding to what logs can prove. The checks take a snapshot to be complete, which a log's is not."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.offline.logs import groups
from rankwatch.offline.logs.departures import is_explained, is_own_end
from rankwatch.offline.logs.records import Attempt
from rankwatch.offline.logs.tracebacks import call_sites
from rankwatch.present.wording import logs as wording
from rankwatch.present.wording import phrases
from rankwatch.present.wording.logs import Doubt

# In a log that is cut off, a majority counts only if it is this many times the rest.
_CLEAR_MAJORITY = 3


def qualified(finding: Finding, job: Job, attempt: Attempt, dumped: Collection[int] = ()) -> Finding:
    """`dumped` are the ranks that a dump speaks for."""
    rests_on_logs = finding.kind == "exited" or any(number not in dumped for number in finding.culprits)
    if finding.culprits and rests_on_logs and (doubt := _doubt(finding, job, attempt, dumped)):
        finding = dataclasses.replace(
            finding,
            culprits=(),
            suspects=tuple(sorted(finding.named)),
            notes=(wording.not_sure(finding.culprits, doubt), *finding.notes),
        )
    elif not finding.culprits and not dumped:
        finding = _without_a_culprit(finding, job, attempt)
    if dumped:
        return finding
    sites = [phrases.call_site(side.operation) for side in finding.sides]
    if finding.kind == "mismatch" and any(sites) and not all(sites):
        finding = dataclasses.replace(finding, advice=wording.one_stack_missing(next(filter(None, sites))))
    return dataclasses.replace(finding, notes=(*finding.notes, *_gaps(finding, job, attempt)))


def _doubt(finding: Finding, job: Job, attempt: Attempt, dumped: Collection[int]) -> Doubt | None:
    if finding.kind in ("exited", "failed"):
        return _doubt_of_ends(finding, attempt)
    if not dumped and not _groups_are_certain(job, attempt):
        return Doubt.GROUP
    if finding.kind == "mismatch":
        is_clear = len(finding.sides[-1].ranks) >= _CLEAR_MAJORITY * len(finding.culprits)
        return None if is_clear or attempt.has_table or dumped else Doubt.MAJORITY
    if finding.kind == "stuck":
        members = len(finding.focus.channel.members) if finding.focus else 0
        return None if len(finding.culprits) == 1 and members > 2 else Doubt.FINISHED
    # The dump signal gives a rank's place in the default group only. If all the others are known to wait,
    # there is nobody that it could be waiting for.
    others = (rank for rank in job.ranks.values() if rank.number not in finding.culprits)
    all_wait = all(rank.failed or any(track.pending for track in rank.tracks) for rank in others)
    is_alone = len(finding.culprits) == 1 and len(job.ranks) == job.world_size
    return None if all_wait and is_alone else Doubt.OTHER_GROUP


def _groups_are_certain(job: Job, attempt: Attempt) -> bool:
    return all(group.is_certain for group in groups.seen_groups(attempt, job.world_size))


def _doubt_of_ends(finding: Finding, attempt: Attempt) -> Doubt | None:
    logs = [attempt.ranks[number] for number in finding.culprits if number in attempt.ranks]
    if not all(is_own_end(log, attempt) and is_explained(log) for log in logs):
        return Doubt.UNEXPLAINED
    ways = {(log.error.type, log.error.code) if log.error else log.exit and log.exit.status for log in logs}
    return Doubt.SEVERAL_ENDS if len(ways) > 1 else None


def _without_a_culprit(finding: Finding, job: Job, attempt: Attempt) -> Finding:
    site = phrases.call_site(finding.focus) or _site_of_errors(attempt)
    if finding.kind == "absent":  # the checks' words are about sidecars
        notes = tuple(note for note in finding.notes if "watched" not in note)
        if all(job.ranks[number].failed for number in finding.suspects):
            both = tuple(sorted({*finding.suspects, *finding.sides[-1].ranks}))
            return dataclasses.replace(finding, notes=notes, suspects=both, advice=wording.MAY_BE_A_DEADLOCK)
        return dataclasses.replace(
            finding, notes=notes, advice=wording.look_at_the_silent(finding.suspects, site)
        )
    if finding.kind not in ("failed", "stuck") or finding.suspects:
        return finding
    busy = {number for number, log in attempt.ranks.items() if log.error or groups.is_waiting(log)}
    if silent := tuple(number for number in job.ranks if number not in busy):
        return dataclasses.replace(
            finding,
            suspects=silent,
            summary=wording.silent_members(finding.summary, silent),
            advice=wording.look_at_the_silent(silent, site),
        )
    if finding.focus and finding.focus.failure:
        failed = [n for n, track in finding.focus.channel.tracks.items() if track.rank.failed]
        words = wording.timed_out_in(phrases.waited_in(finding.focus), failed, site)
        return dataclasses.replace(finding, **words)
    if all(log.error and log.error.code is FailureCode.TIMEOUT for log in attempt.ranks.values()):
        return dataclasses.replace(finding, advice=wording.NO_SEQUENCE)
    return finding


def _site_of_errors(attempt: Attempt) -> str:
    sites = (call_sites(log.error.frames) for log in attempt.ranks.values() if log.error)
    return next((each[0] for each in sites if each), "")


def _gaps(finding: Finding, job: Job, attempt: Attempt) -> Iterator[str]:
    if finding.kind == "exited":
        return
    heard = {n for n, log in attempt.ranks.items() if log.timeouts or log.statuses or log.error}
    if silent := [number for number in job.ranks if number not in heard]:
        yield wording.printed_nothing(silent)
    if finding.kind == "absent" and finding.culprits:
        yield wording.not_why(finding.culprits)
    if finding.focus and not any(each.frames for log in attempt.ranks.values() for each in log.timeouts):
        yield wording.NO_STACKS
    if not finding.culprits or not attempt.has_table:
        yield wording.UNKNOWN_SIZE
