"""Tells a job's log, and its report folder, what is new about its incidents."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from rankwatch.cli.log import say, write
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.history.incidents.closing import mark_closed, was_closed_as
from rankwatch.history.incidents.costs import length_of
from rankwatch.history.report_format import write_report
from rankwatch.present.terminal.drawing import BLANK, rendered, text
from rankwatch.present.terminal.incident import explain
from rankwatch.present.text import count, duration, name_ranks
from rankwatch.present.views.incident import BRIEF, incident_entry
from rankwatch.present.views.parts import local_time
from rankwatch.present.wording.patience import learnt
from rankwatch.proto.v1.query_pb2 import Incident, Job

MAX_SUMMED_UP = 5
MAX_REMEMBERED = 2_000

# A verdict waits this long for its stacks.
_STACKS_SECONDS = 0.6
_REWRITE_SECONDS = 30.0


@dataclass
class _Followed:
    incident: Incident
    known_since: float
    printed: object = None
    is_over: bool = False
    written: Incident | None = None
    written_at: float = 0.0
    report: Path | None = None


class IncidentPrinter:
    def __init__(self, report_dir: Path | None) -> None:
        self._report_dir = report_dir
        self._report_failed = False
        self._followed: dict[str, _Followed] = {}
        self._total = 0

    def incidents(self) -> list[Incident]:
        """Newest first."""
        return [followed.incident for followed in reversed(self._followed.values())]

    def seconds_known(self, incident: Incident) -> float:
        return time.monotonic() - self._followed[incident.id].known_since

    def take(self, newest_first: Sequence[Incident], last: bool = False) -> None:
        for incident in reversed(newest_first):
            if incident.id not in self._followed:
                self._followed[incident.id] = _Followed(incident, time.monotonic())
                self._total += 1
            followed = self._followed[incident.id]
            followed.incident = incident
            self._write(followed)
            if last or not incident.gathering or self.seconds_known(incident) >= _STACKS_SECONDS:
                self._tell_of(followed)
        if len(self._followed) > MAX_REMEMBERED:
            older = list(self._followed.values())[: -MAX_REMEMBERED // 2]
            older.sort(
                key=lambda followed: (followed.incident.open, followed.incident.severity == "critical")
            )
            for followed in older[: len(self._followed) - MAX_REMEMBERED]:
                del self._followed[followed.incident.id]

    def print_now(self, incident: Incident) -> None:
        """Also if its stacks have not come yet."""
        self._print(self._followed[incident.id])

    def finish(self, newest_first: Sequence[Incident]) -> None:
        """The command has ended, so no report may stay open, whatever the sidecar has got round to."""
        self.take(newest_first, last=True)
        self.take([_ended(incident) for incident in self.incidents() if incident.open], last=True)

    def sum_up(self, jobs: Sequence[Job] | None, exit_code: int) -> None:
        ending = f"the command exited with code {exit_code}"
        if jobs is None:
            say(f"{ending}; the sidecar could not be asked, so this summary may be incomplete")
        elif not jobs and not self._total:
            say(
                f"{ending}; no rank was watched. If it called init_process_group, `rankwatch doctor` says why"
            )
        elif jobs:
            job = jobs[-1]
            watched = max(job.watched_ranks, len(job.ranks))
            operations = sum(rank.operations for each in jobs for rank in each.ranks)
            say(
                f"{job.name}: {watched:,} of {count(job.world_size, 'rank')} watched,"
                f" {count(operations, 'operation')}, {count(self._total, 'incident')}; {ending}"
            )
        alike: dict[object, list[_Followed]] = defaultdict(list)
        for followed in sorted(self._followed.values(), key=lambda followed: _worst_first(followed.incident)):
            incident = followed.incident
            alike[incident.severity, incident.kind, _blame(incident), _whereabouts(incident)].append(followed)
        for alike_ones in list(alike.values())[:MAX_SUMMED_UP]:
            incident, times = (
                alike_ones[0].incident,
                f" ({len(alike_ones):,} times)" if alike_ones[1:] else "",
            )
            say(f"{incident.kind}{_blame(incident)}{times}: {incident_entry(incident, local_time).told}")
            say(f"  more: rankwatch explain {alike_ones[0].report or incident.id}")
        if rest := sum(map(len, list(alike.values())[MAX_SUMMED_UP:])):
            say(f"{count(rest, 'more incident')}: see rankwatch incidents")

    def _tell_of(self, followed: _Followed) -> None:
        incident = followed.incident
        if followed.is_over and not incident.open:
            return
        printed = followed.printed
        self._print(followed)
        if was_closed_as(incident, CloseReason.JOB_MOVED_ON):
            followed.is_over, limit = True, incident.evidence.learnt_limit_seconds
            over = f"incident {incident.id} is over: the job moved on after {duration(length_of(incident))}"
            say(f"{over}. {learnt(limit)}" if limit and printed == followed.printed else over)

    def _print(self, followed: _Followed) -> None:
        incident = followed.incident
        verdict = incident.kind, list(incident.culprits), list(incident.suspects)
        if verdict != followed.printed:
            title = (
                f"rankwatch: {'new verdict on incident' if followed.printed else 'incident'} {incident.id}"
            )
            followed.printed = verdict
            if sys.stderr is not None:  # it may be closed
                write(rendered([BLANK, text(title, "reverse"), *explain(incident, BRIEF), BLANK], sys.stderr))

    def _write(self, followed: _Followed) -> None:
        if self._report_dir is None:
            return
        # The length of a wait changes every second.
        gist = deepcopy(followed.incident)
        gist.updated_at = gist.lost_seconds = gist.evidence.waited_seconds = 0
        if gist == followed.written and not (
            gist.open and time.monotonic() - followed.written_at > _REWRITE_SECONDS
        ):
            return
        try:
            followed.report = write_report(self._report_dir, followed.incident)
            followed.written, followed.written_at = gist, time.monotonic()
        except OSError as error:
            if not self._report_failed:
                say(f"warning: cannot write a report in {self._report_dir}: {error.strerror}")
            self._report_failed = True


def _worst_first(incident: Incident) -> tuple[bool, bool, float]:
    passed = was_closed_as(incident, CloseReason.JOB_MOVED_ON)
    return incident.severity != "critical", passed, -incident.evidence.waited_seconds


def _ended(incident: Incident) -> Incident:
    ended = deepcopy(incident)
    mark_closed(ended, CloseReason.JOB_ENDED, max(time.time(), incident.updated_at))
    return ended


def _whereabouts(incident: Incident) -> tuple[str, ...]:
    """Under a framework all waits are at one line, so only the late ranks tell them apart."""
    return tuple(each.activity for each in incident.evidence.ranks if each.role == "culprit")


def _blame(incident: Incident) -> str:
    return f", {name_ranks(incident.culprits)}" if incident.culprits else ""
