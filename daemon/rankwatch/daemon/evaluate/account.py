"""Accounts for the wall time of one attempt: of a host's ranks, or of a whole job on its lead."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rankwatch.daemon.evaluate.crash import crash_of
from rankwatch.daemon.evaluate.losses import LossAccount
from rankwatch.daemon.evaluate.pauses import PauseAccount
from rankwatch.daemon.evaluate.step_split import StepSplitAccount
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.progress import MAX_MARKS, MAX_PAUSES, OUTCOMES, decode_intervals
from rankwatch.daemon.sources.requests import MAX_REQUESTS
from rankwatch.daemon.sources.validation import MAX_BLIND_SPOTS
from rankwatch.diagnosis.checks import Finding
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.model.activity import SHORTEST_PAUSE_SECONDS, Interval, Phase
from rankwatch.diagnosis.model.snapshot import NEVER, Rank
from rankwatch.diagnosis.model.suspensions import suspensions_of
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.diagnosis.timing.requests import Request, RequestTimes
from rankwatch.diagnosis.timing.steps import Mark, StepTimes
from rankwatch.diagnosis.timing.timeline import HANGS, MAX_CULPRITS, Cause, Hang, Stretch
from rankwatch.history import learnt_waits
from rankwatch.history.clock import Now
from rankwatch.history.incidents.stacks import Subject
from rankwatch.history.job_report import add_attempts, point_of
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.attempt_pb2 import Attempt, TimeSplit
from rankwatch.proto.v1.peer_pb2 import Progress

_OF_SPELLS = {each.name: each for each in (Phase.EXPECTED, Phase.CHECKPOINT, Phase.BACKGROUND_CHECKPOINT)}
# Hosts report an expected wait that is under way at least this often.
_REPORTED_SECONDS = 2.0
_MARKS_SECONDS = 60.0
_NOBODY = object()
_CARRIED = (
    "_timeline", "_step_times", "_started_at", "_communicated_at", "_progressed_at", "_counted_from",
    "_losses", "_has_start_up", "_marks", "_step_split", "_pauses", "_request_times", "_hung_at",
)  # fmt: skip


class Account:
    def __init__(self, subject: Subject, attribution: WaitAttribution) -> None:
        self._subject = subject
        self._attribution = attribution
        self._timeline = attribution.timeline
        self._step_times = StepTimes(attribution.timeline)
        self._step_split = StepSplitAccount()
        self._pauses = PauseAccount(attribution.timeline)
        self._losses = LossAccount(attribution.timeline)
        self._request_times = RequestTimes()
        self._timed_by: tuple[object, float] = _NOBODY, NEVER  # the host whose requests count, and until when
        self._hung_at = NEVER
        self._marked_by: object = _NOBODY
        self._marks: deque[Mark] = deque(maxlen=MAX_MARKS)
        self._started_at = self._communicated_at = self._left_at = math.inf
        self._progressed_at = self._ended_at = self._counted_from = NEVER
        self._outcome = ""
        self._has_start_up = False
        self._earlier: Attempt | None = None
        self._suspensions: dict[object, tuple[list[Interval], float | None]] = {}  # by host, with its end
        self._suspended_since = math.inf
        self.is_resumed = False

    @property
    def has_outcome(self) -> bool:
        return bool(self._outcome)

    def carried(self) -> dict[str, Any]:
        earlier = self._earlier.SerializeToString() if self._earlier else None
        return {name: getattr(self, name) for name in _CARRIED} | {"_earlier": earlier}

    def resume(self, carried: dict[str, Any]) -> None:
        vars(self).update(carried)
        self._earlier = Attempt.FromString(carried["_earlier"]) if carried["_earlier"] else None
        self._subject.job.slowing, self.is_resumed = self._step_times.slowing(), True

    def go_on_from(self, earlier: Attempt, at: float) -> None:
        """From totals that reach up to that time: those in the store, or those of a lead that is lost."""
        self._earlier, self._counted_from = earlier, at
        self._attribution.count_from(at)
        self._has_start_up = earlier.split.training > 0

    def go_on_from_stored(self, earlier: Attempt, now: Now) -> None:
        self.go_on_from(earlier, min(earlier.until - now.offset, now.monotonic))

    def take(self, told: Progress, host: object = None, offset: float = 0.0) -> None:
        """`offset` turns the host's clock into ours."""

        def time(name: str, otherwise: float) -> float:
            at = getattr(told, name) + offset
            return at if told.HasField(name) and math.isfinite(at) else otherwise  # type: ignore[arg-type]

        job = self._subject.job
        self._started_at = min(self._started_at, time("started_at", math.inf))
        self._communicated_at = min(self._communicated_at, time("communicated_at", math.inf))
        self._left_at = min(self._left_at, time("left_at", math.inf))
        self._progressed_at = max(self._progressed_at, time("progressed_at", NEVER))
        self._ended_at = max(self._ended_at, time("ended_at", NEVER))
        if told.outcome in OUTCOMES:
            self._outcome = max(self._outcome, told.outcome, key=OUTCOMES.index)
        job.steps = max(job.steps, told.steps)
        for pause in told.pauses[:MAX_PAUSES]:
            if phase := _OF_SPELLS.get(pause.kind):
                self._add(Cause(phase, short(pause.label)), pause.since + offset, pause.until + offset)
        ended_at = time("ended_at", math.inf)
        self._suspensions[host] = (
            decode_intervals(told.suspensions, offset),
            ended_at if ended_at < math.inf else None,
        )
        self._pauses.take(told.lulls, host, offset, job)
        self._attribution.is_serving = self._pauses.is_serving
        if told.marked_steps:
            self._take_marks(told, host, offset)
        self._step_split.take(told, host, offset)
        if told.requests.ended_at:
            self._take_requests(told.requests, host, offset)

    def note_suspensions(self, hosts: Iterable[object], now: float) -> None:
        """One that lasts is not final: its relays may turn out to have been stopped without their ranks."""
        self._suspended_since = math.inf
        parts = (self._suspensions.get(host, ([], None)) for host in hosts)
        for since, until in suspensions_of(parts, self._subject.job.stall_after, now):
            if until < math.inf:
                self._timeline.suspend(since, until)
                self._note_overhang(since, until)
            else:
                self._suspended_since = since

    def _note_overhang(self, since: float, until: float) -> None:
        """Hosts that stopped far earlier, or went on far later, held up the rest. The lead may be one."""
        own = [(a, b) for told, _ in self._suspensions.values() for a, b in told if a < until and since < b]
        first, last = min((a for a, _ in own), default=since), max((b for _, b in own), default=until)
        for begin, end in ((first, since), (until, last)):
            if end - begin >= self._subject.job.stall_after:
                self._add(Cause(Phase.HANG), begin, end)

    def note_hangs(self, findings: Iterable[Finding], now: float) -> float:
        """Gives the time up to which they are noted."""
        until = now
        for finding in findings:
            if policy_of(finding.kind).is_about_pace or not finding.holds_ranks_up:
                continue
            until = min(now, CheckContext(self._subject.job, now).horizon)
            self._hung_at = until
            if finding.is_for_work:
                continue
            since = self._timeline.earlier(until, finding.waited_seconds)
            if not finding.waited_seconds and finding.focus:
                since = max(finding.focus.started_at, self._progressed_at)
            own = tuple(number for number in finding.culprits[:MAX_CULPRITS] if type(number) is int)
            ranks = self._subject.job.ranks
            self._losses.note_hosts(own, self._subject.job)
            # Ranks that wait for one that has gone are on their way out, unless that takes long.
            if finding.waited_seconds or until - since >= self._subject.job.stall_after:
                self._add(Cause(Phase.HANG, culprits=own), max(since, _worked_until(own, ranks)), until)
                self._losses.note_hang(own, until)
        return until

    def note_recovery(self, culprits: Collection[int], places: Iterable[str], seconds: float) -> None:
        """The wait has ended by itself after that long. It is learnt for these places."""
        self._losses.note_recovery(culprits)
        learnt_waits.learn(self._subject.job.learnt_waits, places, seconds)

    def hang_at(self, at: float, due_to: Collection[int | None]) -> Hang | None:
        return self._timeline.hang_at(at, due_to)

    def last_progress_at(self, now: Now) -> float:
        return max(self._progressed_at + now.offset, 0)

    def attempt(self, now: Now, has_ended: bool) -> Attempt:
        if has_ended:
            self._count_marks()
        subject, job, to_wall = self._subject, self._subject.job, now.offset
        self._pauses.settle(now.monotonic, job, self._counted_from, has_ended)
        until = min(now.monotonic, self._ended_at) if has_ended and self._ended_at > NEVER else now.monotonic
        since = min(self._counted_from if self._earlier else self._started_at, until)
        by_cause = self._timeline.seconds(since, until, self._open_stretches(since, until, has_ended))
        split, waits = _split(by_cause, until - since, self._attribution.costs())
        gaps = {why for rank in job.ranks.values() for why in rank.measurement_gaps}
        attempt = Attempt(
            run=subject.incident_key,
            job=subject.name,
            launch=subject.launch,
            owner=subject.owner,
            slurm_job=next((rank.placement.slurm_job for rank in job.ranks.values()), ""),
            state=(self._outcome or "unknown") if has_ended else "running",
            world_size=job.world_size,
            watched_ranks=len(job.ranks),
            started_at=since + to_wall,
            until=until + to_wall,
            steps=job.steps,
            step_seconds=self._step_times.median_seconds,
            recent_step_seconds=self._step_times.recent_seconds,
            last_progress_at=self.last_progress_at(now),
            split=split,
            suspended=self._suspended_since < math.inf and not has_ended,
            expecting="" if has_ended else self._timeline.label_since(now.monotonic - _REPORTED_SECONDS),
            step_times=[
                point_of(span, to_wall)
                for span in self._step_times.spans.items
                if span.until > self._counted_from
            ],
            pauses=self._pauses.totals(by_cause, job),
            pause=None if has_ended else self._pauses.current(now.monotonic, job, self._hung_at),
            learnt_waits=learnt_waits.encode(job.learnt_waits),
            serving=self._pauses.is_serving,
            crash=crash_of(job) if has_ended and self._outcome == "failed" else "",
            measurement_gaps=sorted(gaps)[:MAX_BLIND_SPOTS],
        )
        for cause, seconds in by_cause.items():
            if cause.phase is Phase.EXPECTED:
                attempt.expected.add(label=cause.label, seconds=seconds)
        self._losses.fill(attempt, job, waits, by_cause)
        self._step_split.fill(attempt, job, self._attribution)
        if earlier := self._earlier:
            add_attempts(attempt, [earlier, attempt])
            attempt.started_at, attempt.step_seconds = (
                earlier.started_at,
                attempt.step_seconds or earlier.step_seconds,
            )
        return attempt

    def _add(self, cause: Cause, since: float, until: float) -> None:
        self._timeline.add(cause, max(since, self._counted_from), until)

    def _take_marks(self, told: Progress, host: object, offset: float) -> None:
        """From one host, until its marks fall behind."""
        step_times = self._step_times
        latest = max(told.marked_at, default=NEVER) + offset
        is_behind = not step_times.last or latest - step_times.last.at > _MARKS_SECONDS
        if self._marked_by not in (host, _NOBODY) and not is_behind:
            return
        self._marked_by = host
        for steps, at in zip(told.marked_steps[:MAX_MARKS], told.marked_at, strict=False):
            if self._counted_from < at + offset < math.inf:
                self._marks.append(Mark(steps, at + offset))
        # A hang or a suspension between two of them may be among what is held up.
        if not self._attribution.collector.is_patient:
            self._count_marks()

    def _take_requests(self, told: peer.RequestTimes, host: object, offset: float) -> None:
        """From one host, until it has had none for a while."""
        timed_by, until = self._timed_by
        for at, seconds, operations, size in itertools.islice(
            zip(told.ended_at, told.seconds, told.operations, told.bytes, strict=False), MAX_REQUESTS
        ):
            is_sound = math.isfinite(at) and 0 < seconds < math.inf and operations
            if is_sound and (host == timed_by or at + offset - until > _MARKS_SECONDS):
                self._timed_by = host, at + offset
                self._request_times.add(Request(at + offset, seconds, operations, size))
        self._subject.job.slow_requests = self._request_times.slowing

    def _count_marks(self) -> None:
        step_times = self._step_times
        self._pauses.show_open_ones(self._subject.job)
        while self._marks:
            if step_times.last is None and not self._earlier:
                self._attribution.forget_costs()  # those of its start-up
            step_times.add(self._marks.popleft(), self._attribution.transfers)
        self._subject.job.slowing = step_times.slowing()
        if not self._has_start_up and len(step_times.marks.items) > 3:
            self._has_start_up = True
            self._add(Cause(Phase.START_UP), self._started_at, self._training_since())

    def _training_since(self) -> float:
        step_times = self._step_times
        if not step_times.last:
            return self._communicated_at
        first = step_times.marks.items[0]
        return min(
            max(first.at - (first.steps + 1) * step_times.median_seconds, self._communicated_at), first.at
        )

    def _open_stretches(self, since: float, until: float, has_ended: bool) -> Iterator[Stretch]:
        yield Stretch(self._suspended_since, until, Cause(Phase.SUSPENDED))
        if not self._has_start_up:
            yield Stretch(since, self._training_since(), Cause(Phase.START_UP))
        if has_ended:
            yield Stretch(max(self._left_at, self._progressed_at), until, Cause(Phase.SHUTDOWN))


def _worked_until(culprits: Iterable[int], ranks: dict[int, Rank]) -> float:
    """What they worked at before they hung is no part of the hang."""
    activities = (ranks[number].activity for number in culprits if number in ranks)
    return min(
        (
            each.worked_at
            if each.lull and each.worked_at and each.worked_at > each.lull.since + SHORTEST_PAUSE_SECONDS
            else NEVER
            for each in activities
        ),
        default=NEVER,
    )


def _split(
    by_cause: dict[Cause, float], seconds: float, waits: dict[int, float]
) -> tuple[TimeSplit, dict[int, float]]:
    """Also gives the waits, cut down where a sample has made them more than the time that is left."""
    totals = defaultdict[Phase, float](float)
    for cause, each in by_cause.items():
        totals[cause.phase] += each if cause.phase is not Phase.BACKGROUND_CHECKPOINT else 0
    left, waited = max(seconds - sum(totals.values()), 0.0), sum(waits.values())
    split = TimeSplit(
        training=max(left - waited, 0.0),
        start_up=totals[Phase.START_UP],
        checkpoints=totals[Phase.CHECKPOINT],
        expected_waits=totals[Phase.EXPECTED],
        waits=min(waited, left),
        hangs=sum(totals[phase] for phase in HANGS),
        pauses=totals[Phase.PAUSE],
        shutdown=totals[Phase.SHUTDOWN],
        suspended=totals[Phase.SUSPENDED],
    )
    return split, {number: each * split.waits / waited for number, each in waits.items() if each}
