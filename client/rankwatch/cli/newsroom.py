"""Tells a job's log, and its report folder, what is new about its incidents."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwatch.cli import explanation, terminal
from rankwatch.cli.terminal import BLANK, say
from rankwatch.proto.reports import write_report
from rankwatch.proto.text import count, duration, name_ranks
from rankwatch.proto.v1.query_pb2 import Incident, Job

MAX_SUMMED_UP = 5

# A verdict waits this long for its stacks.
_STACKS_SECONDS = 0.6
_REWRITE_SECONDS = 30.0


@dataclass
class _Story:
    incident: Incident
    known_since: float
    printed: object = None
    closing_printed: bool = False
    written: Incident | None = None
    written_at: float = 0.0
    report: Path | None = None


class Newsroom:
    MAX_FOLLOWED = 32

    def __init__(self, report_dir: Path | None) -> None:
        self._report_dir = report_dir
        self._report_failed = False
        self._stories: dict[str, _Story] = {}
        self._total = 0

    def incidents(self) -> list[Incident]:
        """Newest first."""
        return [story.incident for story in reversed(self._stories.values())]

    def seconds_known(self, incident: Incident) -> float:
        return time.monotonic() - self._stories[incident.id].known_since

    def take(self, newest_first: Sequence[Incident], last: bool = False) -> None:
        for incident in reversed(newest_first[: self.MAX_FOLLOWED]):
            if incident.id not in self._stories:
                self._stories[incident.id] = _Story(incident, time.monotonic())
                self._total += 1
            story = self._stories[incident.id]
            story.incident = incident
            self._write(story)
            if last or not incident.gathering or self.seconds_known(incident) >= _STACKS_SECONDS:
                self._print(story)
        for old in list(self._stories)[: -2 * self.MAX_FOLLOWED]:
            del self._stories[old]

    def sum_up(self, jobs: Sequence[Job] | None, exit_code: int) -> None:
        ending = f"the command exited with code {exit_code}"
        if jobs is None:
            say(f"{ending}; no sidecar answers, so this summary may be incomplete")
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
        for story in list(self._stories.values())[-MAX_SUMMED_UP:]:
            incident = story.incident
            say(f"{incident.kind}{_blame(incident)}: {incident.summary}")
            say(f"  more: rankwatch explain {story.report or incident.id}")

    def _print(self, story: _Story) -> None:
        incident = story.incident
        verdict = incident.kind, list(incident.culprits), list(incident.suspects)
        if verdict != story.printed:
            title = f"rankwatch: {'new verdict on incident' if story.printed else 'incident'} {incident.id}"
            story.printed = verdict
            lines = [
                BLANK,
                terminal.text(title, "reverse"),
                *explanation.explain(incident, explanation.BRIEF),
                BLANK,
            ]
            with contextlib.suppress(OSError):
                terminal.show(lines, to_log=True)
        if incident.closed_because == "the job moved on" and not story.closing_printed:
            story.closing_printed = True
            lasted = duration(incident.closed_at - incident.opened_at)
            say(f"incident {incident.id} is over: the job moved on after {lasted}")

    def _write(self, story: _Story) -> None:
        if self._report_dir is None:
            return
        # The length of a wait changes every second.
        gist = Incident()
        gist.CopyFrom(story.incident)
        gist.updated_at = gist.evidence.waited_seconds = 0
        if gist == story.written and not (
            gist.open and time.monotonic() - story.written_at > _REWRITE_SECONDS
        ):
            return
        try:
            story.report = write_report(self._report_dir, story.incident)
            story.written, story.written_at = gist, time.monotonic()
        except OSError as error:
            if not self._report_failed:
                say(f"warning: cannot write a report in {self._report_dir}: {error.strerror}")
            self._report_failed = True


def _blame(incident: Incident) -> str:
    return f", {name_ranks(incident.culprits)}" if incident.culprits else ""
