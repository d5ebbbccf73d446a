"""The sidecar without its servers: runs, their checks and their incidents. Callers bring the time."""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.common import limits
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.leadership import Leadership
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.cluster.member.member import Member
from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.evaluate.carrying import job_of
from rankwatch.daemon.evaluate.joints import JointGroups, Party
from rankwatch.daemon.garbage import ForgottenJobs
from rankwatch.daemon.settings import Settings
from rankwatch.daemon.sources.live import Feed, LiveSource
from rankwatch.daemon.sources.runs import LOST_AFTER_SECONDS, HostRun, HostRuns
from rankwatch.daemon.sources.validation import Refusal, require_ranks, within
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.timing.attribution import HOLD_SECONDS
from rankwatch.history.carryovers import Carryover
from rankwatch.history.clock import Now, RetentionClock
from rankwatch.history.documents import make_printable
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.incidents.tracker import close
from rankwatch.history.job_report import find_report
from rankwatch.history.owners import Caller, is_known, owner_key
from rankwatch.proto.v1.ingest_pb2 import Hello
from rankwatch.proto.v1.peer_pb2 import SummarizeResponse, Summary
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import GetReportRequest, JobReport

MAX_REFUSALS_KEPT = 8

_HOUSEKEEPING_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass
class Health:
    events: int = 0
    peer_bytes: int = 0
    check_seconds: float = 0.0
    check_errors: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    latest_refusals: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_REFUSALS_KEPT))


class Sidecar:
    def __init__(self, settings: Settings, registry: IncidentRegistry, now: Now) -> None:
        self.settings = settings
        self.registry = registry
        self.runs = HostRuns(settings)
        self.sources: list[LiveSource] = []
        self._joints = JointGroups()
        self.leadership = Leadership(settings, registry, self.runs, self._joints)
        self.health = Health()
        self.http_address = self.peer_address = ""
        self.used_at = now.monotonic
        self._started_at = self._cleaned_up_at = now.monotonic
        self.checked = now
        self._retention = RetentionClock(now)
        self._members: dict[HostRun, Member] = {}
        self._forgotten = ForgottenJobs()
        self._with_errors: weakref.WeakSet[HostRun | LedJob] = weakref.WeakSet()

    @property
    def is_idle(self) -> bool:
        return all(run.ended_at is not None for run in self.runs) and not self.leadership.running()

    def reporter_of(self, run: HostRun) -> Reporter | None:
        return self._members[run].reporter

    def reporters(self) -> list[Reporter]:
        return [
            each for member in self._members.values() if (each := member.reporting(self.checked.monotonic))
        ]

    def join(self, hello: Hello, caller: Caller, now: float) -> tuple[HostRun, Feed]:
        carryover = self._claim_earlier_run(hello, caller)
        name, owner = job_of(carryover) if carryover else ("", None)
        run, feed = self.runs.join(hello, caller, now, name)
        if run not in self._members:
            member = self._members[run] = Member(run, self.registry, self._joints, self.leadership.sidecar_id)
            if run.is_resumed:
                run.attribution.hold(now + HOLD_SECONDS)
            if carryover and owner:
                run.owner.CopyFrom(owner)
                caller.add_as_reader(run.owner)
                member.carrier.resume(carryover, now)
            log.info("watching %s, a job of %d ranks", run.name, run.job.world_size)
        return run, feed

    def _claim_earlier_run(self, hello: Hello, caller: Caller) -> Carryover | None:
        """A rank that names another owner's run gets a new one."""
        if not self.runs.is_of_an_earlier_sidecar(hello.run):
            return None
        carryover = self.registry.carryovers.load(hello.run)
        owner = job_of(carryover)[1] if carryover else self.registry.owner_of(hello.run)
        if owner and is_known(owner) and owner_key(owner) != owner_key(caller.owner):
            hello.run = ""
        return carryover if hello.run else None

    def save_carryovers(self) -> None:
        """The sidecar is about to stop."""
        carriers = [member.carrier for run, member in self._members.items() if run.ended_at is None]
        for carrier in (*carriers, *(lead.carrier for lead in self.leadership.running())):
            carrier.save(self.checked.monotonic)

    def note_events(self, count: int, now: float) -> None:
        """A live source has taken a message in."""
        self.used_at = now
        self.health.events += count

    def take_inspection(self, run: HostRun, inspection: Inspection) -> None:
        _clean(inspection, run.job.world_size, self.checked.wall)
        if member := self._members.get(run):
            member.inspected(inspection)

    def take_summary(self, led: LedJob, host: Host, summary: Summary, now: float) -> None:
        led.take(host, summary, now)
        self.health.peer_bytes += summary.ByteSize()
        lead = self.leadership.leads.get(led.id)
        for inspection in summary.inspections:
            _clean(inspection, led.job.world_size, self.checked.wall)
            if lead and inspection.rank in host.ranks:
                lead.evaluator.inspected(inspection)
        if lead and summary.HasField("progress"):
            lead.evaluator.account.take(summary.progress, host.member, host.offset)
        if lead and summary.wants_stacks:
            lead.evaluator.survey.request(host, host.give_stacks, now)

    def report(self, request: GetReportRequest, caller: Caller) -> JobReport | None:
        for member in self._members.values():
            member.update_attempt(self.checked, request.with_operations)
        return find_report(request, self.registry.attempts.select(caller), self.registry.incidents(caller))

    def member_of(self, run: HostRun) -> Member:
        return self._members[run]

    def orders(self, led: LedJob, host: Host, now: float) -> SummarizeResponse | None:
        with self._contained(led):
            return led.orders(host, now)
        return None

    def refused(self, feed: Feed | None, refusal: Refusal) -> None:
        if feed:  # what is known of it may now be half of a batch
            feed.rank.watched = False
        self.health.refusals[refusal.REASON] += 1
        if str(refusal) not in self.health.latest_refusals:
            self.health.latest_refusals.append(str(refusal))
            log.warning("refused a stream: %s", refusal)

    def was_paused(self, now: float) -> None:
        """Silence during a pause of the sidecar's own says nothing of relays or hosts."""
        for each in (*self.runs, *(lead.led for lead in self.leadership.running())):
            each.job.listening_since = now
            each.attribution.hold(now + HOLD_SECONDS)

    def check(self, now: Now) -> None:
        self.checked = now
        self.sources = [source for source in self.sources if self._goes_on(source, now.monotonic)]
        self._joints.update(self._parties(), now.monotonic)
        self._check_jobs(now)
        if now.monotonic - self._cleaned_up_at >= _HOUSEKEEPING_SECONDS:
            self._cleaned_up_at = now.monotonic
            self._clean_up(now)

    def _check_jobs(self, now: Now) -> None:
        for run in self.runs:
            with self._contained(run):
                if run.ended_at is None:
                    self._members[run].check(now)
                    continue
                self._members[run].update_attempt(now)
                if self._joints.is_troubled(run.incident_key):
                    self._members[run].check_after_the_end(now)
        for lead in self.leadership.running():
            with self._contained(lead.led):
                lead.check(now)

    def _parties(self) -> list[Party]:
        """The jobs that have joint groups, each as far as it is known here. None once all have ended."""
        leads, runs = self.leadership.leads, [run for run in self.runs if run.job.has_joint_groups]
        parties = {
            run.incident_key: Party(
                run.incident_key,
                run.name,
                run.job,
                not run.membership or run.incident_key in leads,
                owner_key(run.owner),
            )
            for run in runs
        }
        detailed = [lead.led for lead in leads.values() if lead.led.machine.state.wants_details]
        parties |= {
            led.id: Party(led.id, led.name, led.job, True, owner_key(led.owner))
            for led in detailed
            if led.job.has_joint_groups
        }
        return list(parties.values()) if detailed or any(run.ended_at is None for run in runs) else []

    def _goes_on(self, source: LiveSource, now: float) -> bool:
        try:
            return source.look(now)
        except Refusal as refusal:
            self.refused(source.feed, refusal)
            return True

    @contextlib.contextmanager
    def _contained(self, job: HostRun | LedJob) -> Iterator[None]:
        """An error in one job must not stop the checks of the others."""
        try:
            yield
        except Exception:
            self.health.check_errors += 1
            if job not in self._with_errors:
                self._with_errors.add(job)
                log.exception("the checks failed on %s; please report this", job.name)
            if isinstance(job, HostRun) and job.is_over(self.checked.monotonic):
                job.ended_at = self.checked.monotonic

    def _kept_ranks(self) -> int:
        led = (lead.led.job for lead in self.leadership.leads.values())
        return sum(len(run.feeds) for run in self.runs) + sum(len(job.ranks) for job in led)

    def _forget_ended(self, now: float) -> None:
        for run in self.runs:
            with self._contained(run):
                self._members[run].prune(now)
        for run in self.runs.forget_ended(now):
            del self._members[run]
        self.leadership.forget_ended(now)

    def _clean_up(self, now: Now) -> None:
        before = self._kept_ranks()
        self._forget_ended(now.monotonic)
        kept = self._kept_ranks()
        self._forgotten.add(before - kept, kept)
        if now.monotonic - self._started_at > LOST_AFTER_SECONDS:
            running = {key for run in self.runs if run.ended_at is None for key in (run.id, run.incident_key)}
            running |= {each.membership.run for each in self.reporters()}
            running |= {lead.led.id for lead in self.leadership.running()}
            for incident in self.registry.open_incidents():
                if incident.run not in running:
                    close(self.registry, incident, CloseReason.JOB_SILENT, now)
            self.registry.attempts.abandon_all_but(running)
        believed = self._retention.wall_time(now)
        self.registry.expire(believed)
        self.registry.attempts.expire(believed)


def _clean(inspection: Inspection, world_size: int, wall_time: float) -> None:
    require_ranks([inspection.rank], world_size, "an inspection")
    within(len(inspection.threads), limits.MAX_THREADS_PER_INSPECTION, "threads in an inspection")
    within(len(inspection.workers), limits.MAX_WORKER_STACKS, "workers' stacks in an inspection")
    for frames in [
        *(each.frames for each in inspection.threads),
        *(each.frames for each in inspection.workers),
    ]:
        within(len(frames), limits.MAX_FRAMES_PER_THREAD, "frames in a stack")
    inspection.taken_at = wall_time
    make_printable(inspection, 2 * limits.MAX_NAME_CHARS)
    if not 0 <= inspection.cpu_percent < math.inf:
        inspection.cpu_percent = 0
