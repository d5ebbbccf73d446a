"""This host's part of one run. It judges its own ranks unless a lead does."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable

from rankwatch.daemon.cluster.member.accounting import Accounting
from rankwatch.daemon.cluster.member.reporter import Reporter, connecting_seconds
from rankwatch.daemon.cluster.status import Alarm, HostStatus
from rankwatch.daemon.evaluate.carrying import Carrier
from rankwatch.daemon.evaluate.host import HostEvaluator
from rankwatch.daemon.evaluate.joints import JointGroups
from rankwatch.daemon.sources.runs import LOST_AFTER_SECONDS, HostRun
from rankwatch.diagnosis.checks import UNDECIDED, Diagnosis, Finding
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.checks.unreachable import lead_unreachable
from rankwatch.diagnosis.checks.waits import Certainty, may_have_waited, waits_of
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.history.clock import Now
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident, Stacks

# After its own ranks have ended, how long a host waits for the lead's verdict before it ends the run.
_LAST_VERDICT_SECONDS = 3.0
_EARLY_SHARE = 0.5  # of the stall threshold


class MemberState(enum.Enum):
    ALONE = enum.auto()  # the job has no lead, or one of another release
    LED = enum.auto()  # the lead judges the job
    CUT_OFF = enum.auto()  # the lead has been silent for too long. Back to LED when it is heard
    RELEASED = enum.auto()  # the lead has said that the whole job is over


class Member:
    def __init__(
        self, run: HostRun, registry: IncidentRegistry, joints: JointGroups, sidecar_id: str
    ) -> None:
        self.run = run
        self.reporter: Reporter | None = None
        self._registry = registry
        self._sidecar_id = sidecar_id
        self._evaluator = HostEvaluator(run, run.attribution, registry, joints)
        self._accounting = Accounting(run, self._evaluator.account, registry.attempts)
        self.carrier = Carrier(run, self._evaluator, registry.carryovers)
        self._ranks_ended_at: float | None = None

    def state(self, now: float) -> MemberState:
        reporter, job = self.reporter, self.run.job
        if reporter is None or reporter.has_other_release:
            return MemberState.ALONE
        if reporter.is_released:
            return MemberState.RELEASED
        silence = now - max(reporter.lead_heard_at, job.listening_since)
        patience = max(job.stall_after, 3 * reporter.interval, 1.5 * connecting_seconds(job.world_size))
        return MemberState.LED if silence < patience else MemberState.CUT_OFF

    def inspected(self, inspection: Inspection) -> None:
        self._evaluator.inspected(inspection)
        if self.reporter:
            self.reporter.add_inspection(inspection)

    def request_stacks(self, asker: object, receive: Callable[[Stacks], None], now: float) -> None:
        if (
            self.reporter
            and self.reporter.lead
            and not self.reporter.problem
            and self.state(now) is MemberState.LED
        ):
            self.reporter.request_stacks(asker, receive)
        else:
            self.request_own_stacks(asker, receive, now)

    def withdraw_request(self, asker: object) -> None:
        if self.reporter:
            self.reporter.withdraw_request(asker)

    def request_own_stacks(self, asker: object, receive: Callable[[Stacks], None], now: float) -> None:
        self._evaluator.survey.request(asker, receive, now)

    def check_after_the_end(self, now: Now) -> None:
        """A job that a group joined to this one may miss it only later."""
        faults, _ = self._evaluator.verdicts(self.run.incident_key, now.monotonic)
        if faults.findings and not self.reporter and not self._evaluator.faults.findings:
            self._evaluator.faults.update(faults, now)
            self._evaluator.end(now)

    def reporting(self, now: float) -> Reporter | None:
        """It goes on after this host's ranks have ended, since the lead may still ask about them."""
        reporter = self.reporter
        if reporter is None or reporter.is_released:
            return None
        given_up = reporter.status.has_ended and now - reporter.lead_heard_at > LOST_AFTER_SECONDS
        return None if given_up else reporter

    def prune(self, now: float) -> None:
        if (channels := self.run.prune(now)) and self.reporter:
            self.reporter.retire(channels)

    def check(self, now: Now) -> None:
        run, at = self.run, now.monotonic
        if run.membership and (self.reporter is None or self.reporter.membership != run.membership):
            self.reporter = Reporter(run, run.membership, self._registry, self._sidecar_id, at)
        self._ranks_ended_at = (self._ranks_ended_at or at) if run.is_over(at) else None
        if self.reporter:
            self.reporter.keep_operations_for_the_lead()
        self._accounting.take_progress(self.reporter, self._ranks_ended_at is not None, at)
        self._accounting.record(self.reporter, now)
        faults, pace = self._evaluator.verdicts(run.incident_key, at)
        faults, state = self._less_known_ones(faults), self.state(at)
        if reporter := self.reporter:
            reporter.report(HostStatus(_alarm(run.job, faults, at), self._ranks_ended_at is not None), at)
            if state in (MemberState.CUT_OFF, MemberState.ALONE):
                reporter.attempt = None  # this host's own account is then the more current
        if reporter and state is not MemberState.ALONE:
            is_cut_off = state is MemberState.CUT_OFF
            faults = self._while_cut_off(reporter, faults) if is_cut_off else self._while_led(reporter, now)
            pace = Diagnosis(run.job)
        self._evaluator.faults.update(faults, now)
        self._evaluator.pace.update(pace, now)
        self._evaluator.survey.advance(at)
        patience = _LAST_VERDICT_SECONDS if state in (MemberState.LED, MemberState.CUT_OFF) else 0
        if self._ranks_ended_at is not None and at - self._ranks_ended_at >= patience:
            run.ended_at = at
            self._evaluator.end(now)
            self._accounting.record(self.reporter, now, at_once=True)
            self.carrier.end()
        elif not is_gathering(run.job, at):
            self.carrier.save_if_due(at)

    def update_attempt(self, now: Now, with_operations: bool = False) -> None:
        """For a report that is asked for, and for what the lead says after this host's ranks have ended."""
        if self.run.ended_at is None and with_operations:
            self._accounting.take_operations(self.reporter, now.monotonic)
        if self.run.ended_at is None or (self.reporter and self._accounting.has_news(self.reporter)):
            self._accounting.record(self.reporter, now, at_once=True)

    def _less_known_ones(self, faults: Diagnosis) -> Diagnosis:
        """Less what another run of the same processes or address reports."""
        if self.run.is_rival:
            return Diagnosis(faults.job)
        if not faults.findings or not self.run.earlier_run or self.run.has_communicated:
            return faults
        earlier = self._registry.incidents()
        lasting = (each for each in earlier if each.run == self.run.earlier_run and _has_lasted(each))
        named = {number for each in lasting for number in (*each.culprits, *each.suspects)}
        return dataclasses.replace(
            faults, findings=tuple(f for f in faults.findings if named.isdisjoint(f.named))
        )

    def _while_led(self, reporter: Reporter, now: Now) -> Diagnosis:
        faults = self._evaluator.faults
        if reporter.lead and reporter.lead_heard_at > faults.found_at:
            faults.withdraw(CloseReason.LEAD_TOOK_OVER, now)
        return Diagnosis.of(self.run.job, UNDECIDED)

    def _while_cut_off(self, reporter: Reporter, own: Diagnosis) -> Diagnosis:
        job = self.run.job
        already_known = any(each.run == self.run.incident_key for each in self._registry.open_incidents())
        sure = tuple(each for each in own.findings if each.culprits and not _may_be_due_to_the_cut(job, each))
        if sure and not already_known:
            return Diagnosis(own.job, sure)
        if not own.findings and all(rank.departure or rank.stop_signal_at for rank in job.watched_ranks()):
            return Diagnosis(job)
        silence = lead_unreachable(
            reporter.membership.addresses[0], reporter.problem, reporter.is_refused, bool(own.findings)
        )
        return Diagnosis.of(job, silence)


def _has_lasted(incident: Incident) -> bool:
    ended = incident.open or was_closed_as(incident, CloseReason.JOB_ENDED)
    return ended and policy_of(incident.kind).is_departure


def _may_be_due_to_the_cut(job: Job, own: Finding) -> bool:
    """What cuts this host off from its lead may have lost an operation's last messages to some ranks."""
    all_here = own.focus and all(map(job.watched, own.focus.channel.members))
    return policy_of(own.kind).is_partly_finished and not all_here


def _alarm(job: Job, own: Diagnosis, now: float) -> Alarm:
    context = CheckContext(job, now)
    waited = _longest_wait(context) / job.stall_after
    if own.findings or waited >= 1 or _has_lost_someone(context):
        return Alarm.FAULT
    return Alarm.EARLY if waited >= _EARLY_SHARE else Alarm.NONE


def _has_lost_someone(context: CheckContext) -> bool:
    ranks = context.job.ranks.values()
    gone = any(r.departure or r.failed or r.stopped or r.relay_lost or not r.watched for r in ranks)
    return gone or context.is_cancelled(context.now)


def _longest_wait(context: CheckContext) -> float:
    """Or 0, if none is long enough for an alarm."""
    shortest = _EARLY_SHARE * context.job.stall_after
    waiting = (rank for rank in context.ranks if may_have_waited(context, rank, shortest))
    waits = (wait for rank in waiting for wait in waits_of(context, rank))
    sure = (wait.seconds(context.horizon) for wait in waits if wait.certainty is not Certainty.OVERTAKEN)
    possible = (
        context.horizon - max(rank.active_at)
        for rank in context.ranks
        if rank.departure is None and any(track.first_not_started_everywhere for track in rank.tracks)
    )
    return max((*sure, *possible), default=0.0)
