"""Judges this host's part of one run, or hands that to the job's lead."""

from __future__ import annotations

from rankwatch.daemon.checks import UNDECIDED, Finding, Verdict, diagnose
from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.straggler import check_straggler
from rankwatch.daemon.checks.unreachable import lead_unreachable
from rankwatch.daemon.checks.waits import Certainty, may_have_waited, waits_of
from rankwatch.daemon.clock import Now
from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.incidents.tracker import IncidentTracker
from rankwatch.daemon.model.reconcile import reconcile
from rankwatch.daemon.model.snapshot import Job
from rankwatch.daemon.sources.relay.runs import LOST_AFTER_SECONDS, HostRun
from rankwatch.proto.closing import CloseReason
from rankwatch.proto.v1.process_pb2 import Inspection

# After its own ranks have ended, how long a host waits for the lead's last word before it calls the run over.
_LAST_WORD_SECONDS = 3.0
# A share of the stall threshold, so that a large job's details are in by the time that a wait is an incident.
_TROUBLED_AT = 0.5


class Watch:
    def __init__(self, run: HostRun, registry: IncidentRegistry, sidecar_id: str) -> None:
        self.run = run
        self.reporter: Reporter | None = None
        self._registry = registry
        self._sidecar_id = sidecar_id
        self._faults, self._stragglers = (
            IncidentTracker(run, registry),
            IncidentTracker(run, registry, about_pace=True),
        )
        self._over_at: float | None = None

    def inspected(self, inspection: Inspection) -> None:
        self._faults.inspected(inspection)
        self._stragglers.inspected(inspection)
        if self.reporter:
            self.reporter.inspections.append(inspection)
            self.reporter.on_news()

    def reporting(self, now: float) -> Reporter | None:
        """It goes on after this host's ranks have ended, since the lead may still ask about them."""
        reporter = self.reporter
        given_up = reporter and reporter.done and now - reporter.lead_heard_at > LOST_AFTER_SECONDS
        return None if given_up or (reporter and reporter.finished) else reporter

    def check(self, now: Now) -> None:
        run, job, at = self.run, self.run.job, now.monotonic
        if run.membership and (self.reporter is None or self.reporter.membership != run.membership):
            self.reporter = Reporter(run, run.membership, self._registry, self._sidecar_id, at)
        self._over_at = (self._over_at or at) if run.is_over(at) else None
        if self.reporter:
            self.reporter.hold_back_forgetting()
        reconcile(job, at)
        verdict = diagnose(job, at)
        if run.attribution.settle(at):
            job.lateness = run.attribution.lateness(at)
        # The last seconds of a job that is ending say nothing of its pace.
        ending = any(rank.departure for rank in job.ranks.values())
        straggler: Verdict = UNDECIDED if ending else check_straggler(job, self._stragglers.culprits)
        if self.reporter:
            verdict, straggler = self._under_a_lead(self.reporter, verdict, now), None
        self._faults.update(verdict, now)
        self._stragglers.update(straggler, now)
        if self._over_at is not None and (
            self.reporter is None or self.reporter.finished or at - self._over_at > _LAST_WORD_SECONDS
        ):
            run.ended_at = at
            self._faults.end(now)
            self._stragglers.end(now)

    def _under_a_lead(self, reporter: Reporter, own: Verdict, now: Now) -> Verdict:
        job, at = self.run.job, now.monotonic
        context = CheckContext(job, at)
        waited = _longest_wait(context) / job.stall_after
        ripe = isinstance(own, Finding) or waited >= 1 or _has_lost_someone(context)
        state = ripe or waited >= _TROUBLED_AT, ripe, self._over_at is not None
        if state != (reporter.troubled, reporter.ripe, reporter.done):
            reporter.troubled, reporter.ripe, reporter.done = state
            reporter.on_news()
        silence = at - max(reporter.lead_heard_at, job.listening_since)
        if silence < max(job.stall_after, 3 * reporter.interval) or reporter.finished:
            if reporter.lead and reporter.lead_heard_at > self._faults.found_at:
                self._faults.withdraw(CloseReason.LEAD_TOOK_OVER, now)
            return UNDECIDED
        ranks = job.watched_ranks()
        already_known = any(each.run == self.run.incident_key for each in self._registry.open_incidents())
        if isinstance(own, Finding) and own.culprits and not already_known and not _may_be_the_cut(job, own):
            return own
        if all(rank.departure or rank.stop_signal_at for rank in ranks) and not isinstance(own, Finding):
            return None
        return lead_unreachable(reporter.membership.addresses[0], reporter.problem, isinstance(own, Finding))


def _may_be_the_cut(job: Job, own: Finding) -> bool:
    """What cuts this host off from its lead may have lost an operation's last messages to some ranks."""
    return own.kind == "stuck" and not (own.focus and all(map(job.watched, own.focus.channel.members)))


def _has_lost_someone(context: CheckContext) -> bool:
    ranks = context.job.ranks.values()
    gone = any(
        rank.departure or rank.failed or rank.stopped or rank.relay_lost or not rank.watched for rank in ranks
    )
    return gone or context.is_cancelled(context.now)


def _longest_wait(context: CheckContext) -> float:
    """Or 0, if none is long enough to trouble the lead with."""
    waiting = (
        r for r in context.ranks if may_have_waited(context, r, _TROUBLED_AT * context.job.stall_after)
    )
    waits = (wait for rank in waiting for wait in waits_of(context, rank))
    sure = (wait.seconds(context.horizon) for wait in waits if wait.certainty is not Certainty.OVERTAKEN)
    possible = (
        context.horizon - max(rank.active_at)
        for rank in context.ranks
        if rank.departure is None and any(track.first_not_started_everywhere for track in rank.tracks)
    )
    return max((*sure, *possible), default=0.0)
