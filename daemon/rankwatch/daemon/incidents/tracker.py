"""Opens, updates and closes the incidents of one run, so that one fault is one incident."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rankwatch.daemon.checks import UNDECIDED, Finding, Verdict
from rankwatch.daemon.clock import Now
from rankwatch.daemon.incidents.evidence import contrast_rank, describe
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.model.snapshot import NEVER, Job
from rankwatch.daemon.wording.phrases import group_label, position
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident

MAX_INSPECTED_RANKS = 8
MAX_INSPECTIONS = 32
MAX_RECURRENCES_NOTED = 8

_RELIEF = {"unreachable": "the silence ended"}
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
class _Case:
    incident: Incident
    finding: Finding
    found_at: float = NEVER
    inspections: dict[int, Inspection] = field(default_factory=dict)
    asked_at: dict[int, float] = field(default_factory=dict)
    described_at: float = NEVER
    saved_at: float = NEVER


class Tracker:
    """Follows faults, or stragglers: a job can have one of each at once."""

    def __init__(
        self,
        run: Subject,
        registry: IncidentRegistry,
        stragglers: bool = False,
        on_saved: Callable[[Incident], None] = lambda _: None,
    ) -> None:
        self._on_saved = on_saved
        self._run = run
        self._registry = registry
        self._case: _Case | None = None
        # Open, but not what holds the job up now: a mismatch that the job ran on from, whose results
        # stay wrong, and whatever an earlier sidecar left.
        self._standing = [
            _copy(incident)
            for incident in registry.open_incidents()
            if incident.run == run.id and (incident.kind == "straggler") == stragglers
        ]

    @property
    def culprits(self) -> tuple[int, ...]:
        return self._case.finding.culprits if self._case else ()

    @property
    def found_at(self) -> float:
        return self._case.found_at if self._case else NEVER

    def withdraw(self, reason: str, now: Now) -> None:
        for incident in [*self._standing, *([self._case.incident] if self._case else [])]:
            self._close(incident, reason, now)
        self._standing, self._case = [], None

    def update(self, verdict: Verdict, now: Now) -> None:
        if verdict is None:
            self._no_fault(now)
        elif verdict is not UNDECIDED:
            self._fault(verdict, now)
        refresh = max(_REFRESH_SECONDS, len(self._run.job.ranks) / _RANKS_DESCRIBED_PER_SECOND)
        if (case := self._case) and now.monotonic - case.described_at >= refresh:
            self._describe(case, now)

    def inspected(self, inspection: Inspection) -> None:
        if (case := self._case) and inspection.rank in case.asked_at:
            case.inspections[inspection.rank], case.described_at = inspection, NEVER

    def end(self, now: Now) -> None:
        """The case is kept, because a slow relay may yet bring the run back."""
        if case := self._case:
            self._describe(case, now)
        for incident in [*self._standing, *([case.incident] if case else [])]:
            self._close(incident, "the job ended", now)

    def _fault(self, finding: Finding, now: Now) -> None:
        case = self._case
        if case is None:
            earlier = self._standing_like(finding)
            if earlier and earlier.kind == "mismatch" and not _is_at(earlier, finding):
                self._note_recurrence(earlier, finding, now)
                return
            case = self._case = _Case(self._open(earlier, now), finding)
        elif _supersedes(finding, case.finding):
            if (finding.kind, finding.named, finding.critical) != (
                case.finding.kind,
                case.finding.named,
                case.finding.critical,
            ):
                case.described_at = NEVER
            case.finding = finding
        case.found_at = now.monotonic
        self._ask_for_stacks(case, now)

    def _no_fault(self, now: Now) -> None:
        for incident in [incident for incident in self._standing if incident.kind != "mismatch"]:
            self._standing.remove(incident)
            self._close(incident, "the job moved on", now)
        case, ranks = self._case, self._run.job.watched_ranks()
        if case is None:
            return
        leaving = any(rank.departure or (rank.stop_signal_at or NEVER) > case.found_at - 1 for rank in ranks)
        if case.finding.final and (leaving or any(max(rank.active_at) < case.found_at - 1 for rank in ranks)):
            return
        self._case = None
        if case.finding.kind == "mismatch":
            case.incident.gathering = False
            self._put(case.incident)
            self._standing.append(case.incident)
        else:
            self._close(
                case.incident,
                "the job was stopped" if leaving else _RELIEF.get(case.finding.kind, "the job moved on"),
                now,
            )

    def _standing_like(self, finding: Finding) -> Incident | None:
        is_mismatch = finding.kind == "mismatch"
        return next((each for each in self._standing if (each.kind == "mismatch") == is_mismatch), None)

    def _open(self, earlier: Incident | None, now: Now) -> Incident:
        if earlier:
            self._standing.remove(earlier)
            return earlier
        run = self._run
        return Incident(
            id=self._registry.new_id(), job=run.name, run=run.id, launch=run.launch, opened_at=now.wall
        )

    def _note_recurrence(self, incident: Incident, finding: Finding, now: Now) -> None:
        assert finding.focus is not None
        notes = incident.evidence.notes
        prefix = f"Again at {position(finding.focus)} of {group_label(finding.focus.channel)}: "
        again = [note for note in notes if note.startswith("Again at ")]
        if len(again) < MAX_RECURRENCES_NOTED and not any(note.startswith(prefix) for note in again):
            notes.append(prefix + finding.summary)
            incident.updated_at = now.wall
            self._put(incident)

    def _ask_for_stacks(self, case: _Case, now: Now) -> None:
        named = itertools.islice(filter(self._run.can_inspect, case.finding.named), MAX_INSPECTED_RANKS)
        for number in [*named, contrast_rank(case.finding)]:
            wanted = number not in case.asked_at and len(case.asked_at) < MAX_INSPECTIONS
            if number is not None and wanted and self._run.can_inspect(number):
                self._run.ask_for_stacks(number)
                case.asked_at[number] = now.monotonic

    def _describe(self, case: _Case, now: Now) -> None:
        incident, before = case.incident, _copy(case.incident)
        describe(incident, case.finding, self._run.job, case.inspections)
        incident.open, incident.closed_at, incident.closed_because = True, 0, ""
        incident.gathering = any(
            number not in case.inspections
            and now.monotonic - at < _INSPECTION_SECONDS
            and self._run.can_inspect(number)
            for number, at in case.asked_at.items()
        )
        case.described_at = now.monotonic
        if incident == before:
            return
        before.evidence.waited_seconds = incident.evidence.waited_seconds
        if incident.kind == "straggler" and (incident.culprits, incident.gathering) == (
            before.culprits,
            before.gathering,
        ):
            before.CopyFrom(incident)  # its figures change every second too
        save = incident != before or now.monotonic - case.saved_at >= _SAVE_SECONDS
        if save:
            case.saved_at = now.monotonic
        incident.updated_at = now.wall
        self._put(incident, save)

    def _put(self, incident: Incident, save: bool = True) -> None:
        self._registry.put(incident, save)
        if save:
            self._on_saved(incident)

    def _close(self, incident: Incident, reason: str, now: Now) -> None:
        self._on_saved(close(self._registry, incident, reason, now))


def close(registry: IncidentRegistry, incident: Incident, reason: str, now: Now) -> Incident:
    closed = _copy(incident)
    closed.open = closed.gathering = False
    closed.closed_because = reason
    closed.closed_at = closed.updated_at = now.wall
    registry.put(closed)
    return closed


def _supersedes(new: Finding, old: Finding) -> bool:
    """Once a job is broken, what follows is wreckage, and may only sharpen the verdict."""
    if old.kind == "mismatch":
        same_place = new.focus and old.focus and position(new.focus) == position(old.focus)
        return new.kind == "mismatch" and bool(same_place) and bool(new.culprits or not old.culprits)
    if new.kind in ("failed", "unreachable") and old.culprits and not new.culprits:
        return False
    if not old.final or new.kind == "mismatch":
        return True
    if old.culprits:
        return new.kind == old.kind and bool(new.culprits)
    return new.kind == old.kind or bool(new.culprits)


def _is_at(incident: Incident, finding: Finding) -> bool:
    focus, evidence = finding.focus, incident.evidence
    group = focus.channel.group if focus else None
    return focus is not None and (position(focus), group.name if group else "") == (
        evidence.position,
        evidence.group,
    )


def _copy(incident: Incident) -> Incident:
    copy = Incident()
    copy.CopyFrom(incident)
    return copy
