"""Opens, updates and closes the incidents of one run, so that one fault is one incident, and two are two."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwatch.diagnosis.checks import Diagnosis, Finding
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.checks.patience import learnt_limit
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.model.snapshot import NEVER, Job
from rankwatch.diagnosis.model.suspensions import is_frozen
from rankwatch.history.attempts import has_grown
from rankwatch.history.clock import Now
from rankwatch.history.incidents.closing import mark_closed, mark_open
from rankwatch.history.incidents.costs import COST_SETTLES_SECONDS, Hangs, cost_of, hang_of
from rankwatch.history.incidents.evidence import describe
from rankwatch.history.incidents.fault_stacks import FaultStacks
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.incidents.sameness import (
    is_a_later_wait,
    is_another_wait,
    is_at,
    is_same_fault,
    may_end,
    names_alike,
    place_of,
    supersedes,
)
from rankwatch.history.incidents.stack_samples import StackSamples
from rankwatch.history.incidents.stacks import Subject
from rankwatch.present.verdict import Circumstances, word_recurrence, word_verdict
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident

MAX_OPEN = 16  # for each run
MAX_RECURRENCES_NOTED = 8
MAX_PLACES_LEARNT = 32  # from one incident

_REFRESH_SECONDS = 1.0
_RANKS_DESCRIBED_PER_SECOND = 2_000
_RANKS_LISTED_PER_SECOND = 20_000
# While only the length of a wait changes, the disk is spared.
_SAVE_SECONDS = 30.0
# How long it takes to find again what an earlier sidecar left open: a fault, and something about pace.
_INHERITED_SECONDS = 5.0, 20.0


@dataclass(eq=False)
class _Fault:
    incident: Incident
    finding: Finding
    job: Job  # which the finding is about
    stacks: FaultStacks
    opened_at: float
    found_at: float = NEVER
    places: dict[str, None] = field(default_factory=dict)  # all at which its late ranks have been
    described_at: float = NEVER
    saved_at: float = NEVER
    wall_offset: float = 0.0  # of the clock that its incident's times are on
    saved_cost: float = 0.0
    waited_at: float = NEVER  # when it was last found to hold ranks up
    hung_at: float = NEVER  # a time within its hang
    was_for_work: bool = False


class IncidentTracker:
    """Follows faults, or incidents about pace."""

    def __init__(
        self,
        run: Subject,
        registry: IncidentRegistry,
        hangs: Hangs,
        about_pace: bool = False,
        on_saved: Callable[[Incident], None] = lambda _: None,
    ) -> None:
        self._inherited_samples: StackSamples | None = None
        self._on_saved = on_saved
        self._hangs = hangs
        self._noted_until = NEVER
        self._just_closed: list[_Fault] = []
        self._inherited_until = run.job.first_heard_at + _INHERITED_SECONDS[about_pace]
        self.opens_and_closes = 0
        self._run = run
        self._registry = registry
        self._faults: list[_Fault] = []
        # Open, but not what holds the job up now: a mismatch that the job ran on from, whose results
        # stay wrong, and whatever an earlier sidecar left.
        self._still_open = [
            _copy(incident)
            for incident in registry.open_incidents()
            if incident.run == run.id and policy_of(incident.kind).is_about_pace == about_pace
        ]

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for fault in self._faults]

    @property
    def found_at(self) -> float:
        return max((fault.found_at for fault in self._faults), default=NEVER)

    @property
    def samples(self) -> StackSamples | None:
        return next(filter(None, (fault.stacks.samples for fault in self._faults)), self._inherited_samples)

    def resume(self, samples: StackSamples | None) -> None:
        """The job's past has been carried over, so there is nothing to wait for."""
        self._inherited_samples, self._inherited_until = samples, NEVER

    def sum_up_inherited(self, kind: str, lost_seconds: float, summary: str) -> None:
        """It has ended before this sidecar could find it again."""
        for incident in (each for each in self._still_open if each.kind == kind):
            incident.lost_seconds, incident.summary = lost_seconds, summary
            del incident.evidence.notes[:]

    def named_by_kind(self) -> dict[str, tuple[int, ...]]:
        inherited = {each.kind: (*each.culprits, *each.suspects) for each in self._still_open}
        return inherited | {finding.kind: finding.named for finding in self.findings}

    def withdraw(self, reason: CloseReason, now: Now) -> None:
        self._close_all(reason, now)
        self._still_open, self._faults = [], []

    def update(self, diagnosis: Diagnosis, now: Now) -> None:
        unmatched, new = list(self._faults), []
        self._noted_until = self._hangs.note_hangs(diagnosis.findings, now.monotonic)
        self._settle_costs(now.monotonic)
        # A mismatch takes over only the incidents that no other finding still accounts for.
        for finding in sorted(diagnosis.findings, key=lambda finding: _stays_open(finding.kind)):
            same = [fault for fault in self._faults if is_same_fault(finding, fault.finding)]
            free = [fault for fault in same if fault in unmatched]
            if own := [fault for fault in same if _stays_open(fault.finding.kind)]:
                free = own[:1]
            unmatched = [fault for fault in unmatched if fault not in free]
            for fault in free:  # faults whose waits have come to meet stay apart, as they were
                self._found(fault, finding if len(free) == 1 else fault.finding, diagnosis.job, now)
            new += [] if free else [finding]
        for finding in new:
            self._new(finding, diagnosis.job, unmatched, now)
        if not diagnosis.undecided:
            self._gone(unmatched, now)
        refresh = max(_REFRESH_SECONDS, len(self._run.job.ranks) / _RANKS_DESCRIBED_PER_SECOND)
        for fault in self._faults:
            listing = len(fault.finding.waiting) / _RANKS_LISTED_PER_SECOND
            if now.monotonic - fault.described_at >= max(refresh, listing):
                self._describe(fault, now)

    def inspected(self, inspection: Inspection) -> None:
        for fault in self._faults:
            if fault.stacks.take(inspection) and not may_end(fault.finding):
                _confirm_stacks(fault)

    def end(self, now: Now) -> None:
        """The findings are kept, because a slow relay may yet bring the run back."""
        for fault in self._faults:
            self._describe(fault, now, is_over=True)
        self._close_all(CloseReason.JOB_ENDED, now)

    def _new(self, finding: Finding, job: Job, unmatched: list[_Fault], now: Now) -> None:
        # What has taken the place of a fault that the job cannot get over has followed from it, and what
        # has taken the place of a guess may be its answer.
        if cause := next(
            (each for each in unmatched if self._lingers(each) or _is_a_guess(each.finding)), None
        ):
            unmatched.remove(cause)
            self._found(cause, finding, job, now)
            return
        earlier = self._still_open_like(finding, now)
        if earlier and _stays_open(earlier.kind) and not is_at(earlier, finding):
            self._note_recurrence(earlier, finding, now)
        elif earlier or len(self._faults) + len(self._still_open) < MAX_OPEN + (
            not _stays_open(finding.kind)
        ):
            stacks = FaultStacks(self._run)
            self._faults.append(
                _Fault(self._open(earlier, now), finding, job, stacks, now.monotonic, wall_offset=now.offset)
            )
            if earlier:
                stacks.inherit(earlier.evidence)
                if policy_of(finding.kind).samples_stacks:
                    stacks.samples, self._inherited_samples = self._inherited_samples, None
            self._found(self._faults[-1], finding, job, now)

    def _found(self, fault: _Fault, finding: Finding, job: Job, now: Now) -> None:
        old = fault.finding
        fault.waited_at = now.monotonic if finding.waited_seconds else fault.waited_at
        held_until = self._noted_until if finding.holds_ranks_up else NEVER
        is_silence = finding.kind == old.kind and policy_of(old.kind).is_silence
        if is_silence and 0 < now.monotonic - fault.waited_at < job.silent_after:
            finding = old
        if finding is old or supersedes(finding, old):
            if (finding.kind, finding.named, finding.critical) != (old.kind, old.named, old.critical):
                fault.described_at = NEVER
            if is_another_wait(finding, old):
                fault.stacks.start_over()
                fault.places, fault.described_at, fault.was_for_work = {}, NEVER, False
            fault.was_for_work |= finding.is_for_work
            fault.finding, fault.job = finding, job if finding is not old else fault.job
            if len(fault.places) < MAX_PLACES_LEARNT:
                seen = itertools.chain.from_iterable(finding.places)
                fault.places.update(dict.fromkeys(itertools.islice(seen, MAX_PLACES_LEARNT)))
            fault.hung_at = max(fault.hung_at, held_until)
        elif (
            _stays_open(finding.kind)
            and finding.focus
            and old.focus
            and finding.focus.channel.group is not old.focus.channel.group
        ):
            self._note_recurrence(fault.incident, finding, now)
        fault.found_at = now.monotonic
        _confirm_stacks(fault)
        fault.stacks.ask(fault.finding, now.monotonic)

    def _gone(self, faults: list[_Fault], now: Now) -> None:
        if now.monotonic >= self._inherited_until:
            for incident in [incident for incident in self._still_open if not _stays_open(incident.kind)]:
                self._still_open.remove(incident)
                self._close_inherited(incident, policy_of(incident.kind).when_gone, now)
        for fault in [each for each in faults if not self._lingers(each) and not self._is_unheard(each, now)]:
            self._faults.remove(fault)
            if _stays_open(fault.finding.kind):
                fault.incident.gathering = False
                self._put(fault.incident)
                self._still_open.append(fault.incident)
            else:
                if policy_of(fault.finding.kind).is_about_pace:
                    self._describe(fault, now, is_over=True)
                fault.incident.evidence.waited_seconds = fault.finding.waited_seconds
                fault.incident.lost_seconds = self._cost(fault)
                _follow_the_clock(fault, now)
                if (reason := self._why_gone(fault)) is CloseReason.JOB_MOVED_ON:
                    self._learn(fault, now.monotonic)
                fault.incident = self._close(fault.incident, reason, now)
                self._just_closed = [*self._just_closed, fault][-MAX_OPEN:]

    def _learn(self, fault: _Fault, now: float) -> None:
        """What hardware explains is nothing to get used to."""
        finding, incident = fault.finding, fault.incident
        if policy_of(finding.kind).is_about_pace:
            return
        late, since = (
            filter(None, map(self._run.job.ranks.get, finding.named or finding.involved)),
            fault.opened_at,
        )
        has_ended = all(
            max(*r.active_at, r.activity.busy_until) > since - 1 and not r.activity.was_suspended(since, now)
            for r in late
        )
        is_usual = has_ended and finding.places and all(finding.places) and not finding.final
        seconds = finding.waited_seconds + now - fault.found_at
        places = list(fault.places) if is_usual and incident.points_at != "hardware" else []
        self._hangs.note_recovery(finding.culprits, places, seconds)
        if finding.is_for_work:  # its summary has said when the job would time out
            known = Circumstances(inspections=fault.stacks.inspections, is_over=True)
            incident.summary = word_verdict(finding, fault.job, known).summary
        if places:
            incident.evidence.learnt_limit_seconds = learnt_limit(seconds, finding.focus)

    def _cost(self, fault: _Fault) -> float:
        return cost_of(fault.finding, fault.hung_at, self._hangs, fault.was_for_work)

    def _settle_costs(self, now: float) -> None:
        self._just_closed = [each for each in self._just_closed if now - each.found_at < COST_SETTLES_SECONDS]
        for fault in self._just_closed:
            if now - fault.described_at >= _REFRESH_SECONDS and fault.hung_at > NEVER:
                fault.described_at = now
                if (cost := self._cost(fault)) != fault.incident.lost_seconds:
                    fault.incident = _copy(fault.incident)
                    fault.incident.lost_seconds = cost
                    self._put(fault.incident)

    def _lingers(self, fault: _Fault) -> bool:
        """The job cannot recover from it, and has not shown otherwise."""
        if not fault.finding.final:
            return False
        since = fault.found_at - 1
        involved = [rank for rank in self._run.job.watched_ranks() if rank.number in fault.finding.involved]
        return any(
            rank.departure or (rank.stop_signal_at or NEVER) > since or max(rank.active_at) < since
            for rank in involved
        )

    def _is_unheard(self, fault: _Fault, now: Now) -> bool:
        """Those who waited have gone silent, which does not show that their wait is over."""
        job, waiting = self._run.job, fault.finding.waiting
        ranks = (rank for number in waiting if (rank := job.watched(number)))
        heard = [not is_frozen(rank, now.monotonic - job.silent_after) for rank in ranks]
        return bool(fault.finding.waited_seconds and heard) and not any(heard)

    def _why_gone(self, fault: _Fault) -> CloseReason:
        ranks, usual = self._run.job.watched_ranks(), policy_of(fault.finding.kind).when_gone
        involved = [rank for rank in ranks if rank.number in fault.finding.involved]
        if involved and all(max(rank.active_at) > fault.opened_at and not rank.failed for rank in involved):
            return usual
        if any(rank.stop_signal_at is not None for rank in ranks):
            return CloseReason.JOB_STOPPED
        return CloseReason.JOB_ENDED if any(rank.departure for rank in ranks) else usual

    def _still_open_like(self, finding: Finding, now: Now) -> Incident | None:
        kindred = [each for each in self._still_open if _stays_open(each.kind) == _stays_open(finding.kind)]
        kindred = [each for each in kindred if not is_a_later_wait(finding, each, now.wall)]
        if policy_of(finding.kind).is_about_pace:
            kindred = [each for each in kindred if each.kind == finding.kind]
        alike = [each for each in kindred if is_at(each, finding)] + [
            e for e in kindred if names_alike(e, finding)
        ]
        return next(iter(alike if _stays_open(finding.kind) else alike + kindred), None)

    def _open(self, earlier: Incident | None, now: Now) -> Incident:
        if earlier:
            self._still_open.remove(earlier)
            return earlier
        run = self._run
        self.opens_and_closes += 1
        return Incident(
            id=self._registry.new_id(), job=run.name, run=run.id, launch=run.launch, opened_at=now.wall
        )

    def _note_recurrence(self, incident: Incident, finding: Finding, now: Now) -> None:
        evidence, place = incident.evidence, place_of(finding)
        is_new = (
            place and place not in evidence.recurrences and len(evidence.recurrences) < MAX_RECURRENCES_NOTED
        )
        if finding.focus and place and is_new and incident.kind:
            evidence.recurrences.append(place)
            evidence.notes.append(word_recurrence(finding, self._run.job))
            incident.updated_at = now.wall
            self._put(incident)

    def _describe(self, fault: _Fault, now: Now, is_over: bool = False) -> None:
        _follow_the_clock(fault, now)
        incident, before, stacks = fault.incident, _copy(fault.incident), fault.stacks
        samples = stacks.samples.conclusion if stacks.samples else ""
        describe(incident, fault.finding, fault.job, stacks.inspections, stacks.asked, samples, is_over)
        incident.lost_seconds = self._cost(fault)
        recurrences = before.evidence.recurrences
        incident.evidence.recurrences.extend(recurrences)
        incident.evidence.notes.extend(before.evidence.notes[-len(recurrences) :] if recurrences else ())
        mark_open(incident)
        incident.owner.CopyFrom(self._run.owner)
        incident.gathering = stacks.is_gathering(now.monotonic)
        fault.described_at = now.monotonic
        if incident == before:
            return
        before.evidence.waited_seconds = incident.evidence.waited_seconds
        before.lost_seconds = incident.lost_seconds
        if policy_of(incident.kind).is_about_pace and _gist(incident) == _gist(before):
            before.CopyFrom(incident)  # its figures change every second too
        is_due = now.monotonic - fault.saved_at >= _SAVE_SECONDS or has_grown(
            fault.saved_cost, incident.lost_seconds
        )
        if save := incident != before or is_due:
            fault.saved_at, fault.saved_cost = now.monotonic, incident.lost_seconds
        incident.updated_at = now.wall
        self._put(incident, save)

    def _put(self, incident: Incident, save: bool = True) -> None:
        self._registry.put(incident, save)
        if save:
            self._on_saved(incident)

    def _close_all(self, reason: CloseReason, now: Now) -> None:
        for incident in self._still_open:
            self._close_inherited(incident, reason, now)
        for fault in self._faults:
            self._close(fault.incident, reason, now)

    def _close_inherited(self, incident: Incident, reason: CloseReason, now: Now) -> None:
        """A hang that ended while no sidecar ran has the end and the cost that the job's report has."""
        hang = hang_of(incident, incident.opened_at - now.offset, self._hangs)
        if hang and incident.evidence.waited_seconds and not _stays_open(incident.kind):
            seconds = max(hang.seconds, incident.evidence.waited_seconds)
            incident.lost_seconds = incident.evidence.waited_seconds = seconds
            now = Now(hang.until, max(hang.until + now.offset, incident.updated_at))
        self._close(incident, reason, now)

    def _close(self, incident: Incident, reason: CloseReason, now: Now) -> Incident:
        self.opens_and_closes += 1
        self._on_saved(closed := close(self._registry, incident, reason, now))
        return closed


def close(registry: IncidentRegistry, incident: Incident, reason: CloseReason, now: Now) -> Incident:
    closed = _copy(incident)
    mark_closed(closed, reason, now.wall)
    registry.put(closed)
    return closed


def _confirm_stacks(fault: _Fault) -> None:
    if fault.stacks.confirm(fault.finding):
        fault.described_at = NEVER


def _follow_the_clock(fault: _Fault, now: Now) -> None:
    """When the wall clock is set, an incident's start moves with its job's, and its length stays true."""
    if abs(step := now.offset - fault.wall_offset) >= 1:
        fault.incident.opened_at += step
        fault.wall_offset = now.offset


def _gist(incident: Incident) -> object:
    return list(incident.culprits), incident.gathering, incident.points_at, incident.advice


def _is_a_guess(finding: Finding) -> bool:
    return (
        not finding.culprits and not _stays_open(finding.kind) and not policy_of(finding.kind).is_about_pace
    )


def _stays_open(kind: str) -> bool:
    return policy_of(kind).corrupts_results


def _copy(incident: Incident) -> Incident:
    copy = Incident()
    copy.CopyFrom(incident)
    return copy
