"""Opens, updates and closes the incidents of one run, so that one fault is one incident."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rankwatch.daemon.checks import UNDECIDED, Finding, Verdict
from rankwatch.daemon.checks.kinds import policy_of
from rankwatch.daemon.clock import Now
from rankwatch.daemon.incidents.evidence import contrast_rank, describe
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.model.snapshot import NEVER, Job
from rankwatch.daemon.wording.mismatch import again
from rankwatch.proto.closing import CloseReason, mark_closed, mark_open
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident, Place

MAX_INSPECTED_RANKS = 8
MAX_INSPECTIONS = 32
MAX_RECURRENCES_NOTED = 8

_INSPECTION_SECONDS = 5.0
_REFRESH_SECONDS = 1.0
_RANKS_DESCRIBED_PER_SECOND = 2_000
# While only the length of a wait changes, the disk is spared.
_SAVE_SECONDS = 30.0


class Subject(Protocol):
    """A host's part of a run, or a whole job as its lead sees it."""

    id: str
    name: str
    launch: str
    job: Job

    def can_inspect(self, number: int) -> bool: ...

    def ask_for_stacks(self, number: int) -> None: ...


@dataclass
class _Current:
    incident: Incident
    finding: Finding
    found_at: float = NEVER
    inspections: dict[int, Inspection] = field(default_factory=dict)
    asked_at: dict[int, float] = field(default_factory=dict)
    described_at: float = NEVER
    saved_at: float = NEVER


class IncidentTracker:
    """Follows faults, or stragglers: a job can have one of each at once."""

    def __init__(
        self,
        run: Subject,
        registry: IncidentRegistry,
        about_pace: bool = False,
        on_saved: Callable[[Incident], None] = lambda _: None,
    ) -> None:
        self._on_saved = on_saved
        self._run = run
        self._registry = registry
        self._current: _Current | None = None
        # Open, but not what holds the job up now: a mismatch that the job ran on from, whose results
        # stay wrong, and whatever an earlier sidecar left.
        self._still_open = [
            _copy(incident)
            for incident in registry.open_incidents()
            if incident.run == run.id and policy_of(incident.kind).is_about_pace == about_pace
        ]

    @property
    def culprits(self) -> tuple[int, ...]:
        return self._current.finding.culprits if self._current else ()

    @property
    def found_at(self) -> float:
        return self._current.found_at if self._current else NEVER

    def withdraw(self, reason: CloseReason, now: Now) -> None:
        for incident in [*self._still_open, *([self._current.incident] if self._current else [])]:
            self._close(incident, reason, now)
        self._still_open, self._current = [], None

    def update(self, verdict: Verdict, now: Now) -> None:
        if verdict is None:
            self._no_fault(now)
        elif verdict is not UNDECIDED:
            self._fault(verdict, now)
        refresh = max(_REFRESH_SECONDS, len(self._run.job.ranks) / _RANKS_DESCRIBED_PER_SECOND)
        if (current := self._current) and now.monotonic - current.described_at >= refresh:
            self._describe(current, now)

    def inspected(self, inspection: Inspection) -> None:
        if (current := self._current) and inspection.rank in current.asked_at:
            current.inspections[inspection.rank], current.described_at = inspection, NEVER

    def end(self, now: Now) -> None:
        """The current finding is kept, because a slow relay may yet bring the run back."""
        if current := self._current:
            self._describe(current, now)
        for incident in [*self._still_open, *([current.incident] if current else [])]:
            self._close(incident, CloseReason.JOB_ENDED, now)

    def _fault(self, finding: Finding, now: Now) -> None:
        current = self._current
        if current is None:
            earlier = self._still_open_like(finding)
            if earlier and _stays_open(earlier.kind) and not _is_at(earlier, finding):
                self._note_recurrence(earlier, finding, now)
                return
            current = self._current = _Current(self._open(earlier, now), finding)
        elif _supersedes(finding, current.finding):
            if (finding.kind, finding.named, finding.critical) != (
                current.finding.kind,
                current.finding.named,
                current.finding.critical,
            ):
                current.described_at = NEVER
            current.finding = finding
        current.found_at = now.monotonic
        self._ask_for_stacks(current, now)

    def _no_fault(self, now: Now) -> None:
        for incident in [incident for incident in self._still_open if not _stays_open(incident.kind)]:
            self._still_open.remove(incident)
            self._close(incident, CloseReason.JOB_MOVED_ON, now)
        current, ranks = self._current, self._run.job.watched_ranks()
        if current is None:
            return
        leaving = any(
            rank.departure or (rank.stop_signal_at or NEVER) > current.found_at - 1 for rank in ranks
        )
        if current.finding.final and (
            leaving or any(max(rank.active_at) < current.found_at - 1 for rank in ranks)
        ):
            return
        self._current = None
        if _stays_open(current.finding.kind):
            current.incident.gathering = False
            self._put(current.incident)
            self._still_open.append(current.incident)
        else:
            self._close(
                current.incident,
                CloseReason.JOB_STOPPED if leaving else policy_of(current.finding.kind).when_gone,
                now,
            )

    def _still_open_like(self, finding: Finding) -> Incident | None:
        return next(
            (each for each in self._still_open if _stays_open(each.kind) == _stays_open(finding.kind)), None
        )

    def _open(self, earlier: Incident | None, now: Now) -> Incident:
        if earlier:
            self._still_open.remove(earlier)
            return earlier
        run = self._run
        return Incident(
            id=self._registry.new_id(), job=run.name, run=run.id, launch=run.launch, opened_at=now.wall
        )

    def _note_recurrence(self, incident: Incident, finding: Finding, now: Now) -> None:
        evidence, place = incident.evidence, _place(finding)
        if (
            finding.focus
            and place
            and place not in evidence.recurrences
            and len(evidence.recurrences) < MAX_RECURRENCES_NOTED
        ):
            evidence.recurrences.append(place)
            evidence.notes.append(again(finding.focus, finding.summary))
            incident.updated_at = now.wall
            self._put(incident)

    def _ask_for_stacks(self, current: _Current, now: Now) -> None:
        named = itertools.islice(filter(self._run.can_inspect, current.finding.named), MAX_INSPECTED_RANKS)
        for number in [*named, contrast_rank(current.finding)]:
            wanted = number not in current.asked_at and len(current.asked_at) < MAX_INSPECTIONS
            if number is not None and wanted and self._run.can_inspect(number):
                self._run.ask_for_stacks(number)
                current.asked_at[number] = now.monotonic

    def _describe(self, current: _Current, now: Now) -> None:
        incident, before = current.incident, _copy(current.incident)
        describe(incident, current.finding, self._run.job, current.inspections)
        mark_open(incident)
        incident.gathering = any(
            number not in current.inspections
            and now.monotonic - at < _INSPECTION_SECONDS
            and self._run.can_inspect(number)
            for number, at in current.asked_at.items()
        )
        current.described_at = now.monotonic
        if incident == before:
            return
        before.evidence.waited_seconds = incident.evidence.waited_seconds
        if policy_of(incident.kind).is_about_pace and (incident.culprits, incident.gathering) == (
            before.culprits,
            before.gathering,
        ):
            before.CopyFrom(incident)  # its figures change every second too
        save = incident != before or now.monotonic - current.saved_at >= _SAVE_SECONDS
        if save:
            current.saved_at = now.monotonic
        incident.updated_at = now.wall
        self._put(incident, save)

    def _put(self, incident: Incident, save: bool = True) -> None:
        self._registry.put(incident, save)
        if save:
            self._on_saved(incident)

    def _close(self, incident: Incident, reason: CloseReason, now: Now) -> None:
        self._on_saved(close(self._registry, incident, reason, now))


def close(registry: IncidentRegistry, incident: Incident, reason: CloseReason, now: Now) -> Incident:
    closed = _copy(incident)
    mark_closed(closed, reason, now.wall)
    registry.put(closed)
    return closed


def _supersedes(new: Finding, old: Finding) -> bool:
    """After a final finding, later failures are its consequences: they may add culprits, but no new kind."""
    if policy_of(old.kind).corrupts_results:
        same_place = _place(new) is not None and _place(new) == _place(old)
        return new.kind == old.kind and same_place and bool(new.culprits or not old.culprits)
    if policy_of(new.kind).is_symptom and old.culprits and not new.culprits:
        return False
    if not old.final or policy_of(new.kind).corrupts_results:
        return True
    if old.culprits:
        return new.kind == old.kind and bool(new.culprits)
    return new.kind == old.kind or bool(new.culprits)


def _place(finding: Finding) -> Place | None:
    if (focus := finding.focus) is None:
        return None
    group = focus.channel.group
    return Place(group=group.name if group else "", backend=focus.channel.backend, sequence=focus.sequence)


def _is_at(incident: Incident, finding: Finding) -> bool:
    evidence = incident.evidence
    return _place(finding) == Place(
        group=evidence.group, backend=evidence.backend, sequence=evidence.sequence
    )


def _stays_open(kind: str) -> bool:
    return policy_of(kind).corrupts_results


def _copy(incident: Incident) -> Incident:
    copy = Incident()
    copy.CopyFrom(incident)
    return copy
