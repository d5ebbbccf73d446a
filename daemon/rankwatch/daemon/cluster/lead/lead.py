"""Leads one job: compares its hosts' digests, and has it evaluated while something is wrong."""

from __future__ import annotations

import time

from rankwatch.daemon.cluster.lead.accounting import LeadAccounting
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.cluster.lead.state import LeadState
from rankwatch.daemon.cluster.member.reporter import connecting_seconds
from rankwatch.daemon.evaluate.carrying import Carrier
from rankwatch.daemon.evaluate.job import JobEvaluator
from rankwatch.daemon.evaluate.joints import JointGroups
from rankwatch.daemon.sources.runs import LOST_AFTER_SECONDS
from rankwatch.diagnosis.checks import UNDECIDED, Diagnosis
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.checks.parting import compared_tracks
from rankwatch.diagnosis.model.snapshot import NEVER, Channel
from rankwatch.diagnosis.timing.attribution import HOLD_SECONDS
from rankwatch.history.clock import Now
from rankwatch.history.incidents.registry import IncidentRegistry

MAX_FOCUSES = 16
MAX_HOSTS_ASKED = 64  # hosts that have a wait of their own report unasked

_ASK_ALL_SECONDS = 2.0
_RANKS_SUMMED_PER_SECOND = 1_500
_FOCUS_SECONDS = 2.0
_HISTORY_SECONDS = 0.5
# The checks take at most this share of the lead's time while something is wrong.
_CHECKING_SHARE = 0.5
# And this share while nothing is wrong, or nothing has changed since a verdict.
_RECHECKING_SHARE = 0.1
_LONGEST_REST_SECONDS = 5.0


class Lead:
    def __init__(self, led: LedJob, registry: IncidentRegistry, joints: JointGroups) -> None:
        self.led = led
        self.evaluator = JobEvaluator(led, led.attribution, registry, joints, led.publisher.publish)
        self._accounting = LeadAccounting(led, self.evaluator.account, registry.attempts)
        self.carrier = Carrier(led, self.evaluator, registry.carryovers)
        if carryover := registry.carryovers.load(led.id):
            self.carrier.resume(carryover, led.job.first_heard_at)
            led.attribution.hold(led.job.first_heard_at + HOLD_SECONDS)
        self._machine = led.machine
        self._check_at = self._recheck_at = NEVER
        self._changes_taken = 0
        self._found_at: float | None = None
        self._histories_asked_at: dict[tuple[Channel, int, int], float] = {}
        self._undecided = Diagnosis.of(led.job, UNDECIDED)

    @property
    def ended_at(self) -> float | None:
        return self._machine.ended_at

    def check(self, now: Now) -> None:
        led, at = self.led, now.monotonic
        led.review(at)
        self.evaluator.recall_waits()
        self.evaluator.note_suspension(at)
        self._compare(at)
        self._advance(at)
        if at >= self._check_at and (at >= self._recheck_at or self._changes_taken != led.changes):
            self._evaluate(now)
            self._end_if_over(now)
        elif self._machine.state.wants_details:
            self.evaluator.faults.update(self._undecided, now)  # stacks may have come
        self.evaluator.survey.advance(at)
        if self.ended_at is None:
            self._accounting.publish(now)
            self.carrier.save_if_due(at)

    def _evaluate(self, now: Now) -> None:
        led, at, began = self.led, now.monotonic, time.process_time()
        verdict = self._verdict(at)
        self.evaluator.faults.update(verdict, now)
        self.evaluator.attribute_waits(at, max(1.0, led.job.world_size / _RANKS_SUMMED_PER_SECOND))
        led.review(at)  # a straggler's incident needs it examined
        ending = (
            verdict.findings
            or verdict.undecided
            or any(host.status.has_ended for host in led.examined.values())
        )
        self.evaluator.pace.update(self._undecided if ending else self.evaluator.judge_pace(at), now)
        cost = time.process_time() - began
        is_settled = verdict.findings or not self._machine.state.wants_details
        self._check_at = at + min(cost / _CHECKING_SHARE, _LONGEST_REST_SECONDS)
        self._recheck_at = at + cost / _RECHECKING_SHARE if is_settled else NEVER

    def _compare(self, now: float) -> None:
        led = self.led
        live = {host for host in led.examined.values() if host.is_live(now, led.job.silent_after)}
        led.comparer.advance(live, now)
        away = (host for host in led.examined.values() if not host.connected and not host.status.has_ended)
        if any(now - host.heard_at < LOST_AFTER_SECONDS for host in away):  # its sidecar may be restarting
            led.attribution.hold(now + HOLD_SECONDS)

    def _advance(self, now: float) -> None:
        led, focuses, wanted = self.led, self._focuses(), self._machine.state.wants_details
        self._machine.advance(bool(focuses), focuses != led.focuses, now)
        if (self._machine.state.wants_details, focuses) != (wanted, led.focuses):
            led.ask_anew(focuses)
            self._check_at = self._recheck_at = NEVER

    def _focuses(self) -> dict[Channel, int]:
        found = [(each.channel, each.differs_at or 0) for each in self.led.comparer.differing]
        found += [item for host in self.led.examined.values() for item in host.disagreements.items()]
        focuses: dict[Channel, int] = {}
        for channel, sequence in found:
            if channel in focuses or len(focuses) < MAX_FOCUSES:
                focuses[channel] = min(sequence, focuses.get(channel, sequence))
        return focuses

    def _is_ready(self, now: float) -> bool:
        return self.led.has_all_hosts(now) and self.led.screen.is_settled(self.led.heartbeat, now)

    def _verdict(self, now: float) -> Diagnosis:
        led, state = self.led, self._machine.state
        if state is LeadState.COLLECTING or not self._is_ready(now):
            return self._undecided
        if state.wants_details and self._changes_taken != led.changes:
            self._changes_taken = led.changes
            led.screen.stand_in(led.heartbeat)
            self.evaluator.take_details(led.focuses, now)
        if not led.screen.count_votes(led.focuses, now):
            return self._undecided
        if state is LeadState.REFRESHING:
            self._ask_stale_hosts(now)
            return self._undecided
        return (
            self._diagnosis(now)
            if state is LeadState.DIAGNOSING
            else Diagnosis.of(led.job, self.evaluator.silence(now))
        )

    def _ask_stale_hosts(self, now: float) -> None:
        stale, since = self._machine.stale_hosts(now), self._machine.fault_at or now
        if len(stale) <= MAX_HOSTS_ASKED or now - since > _ASK_ALL_SECONDS:
            for host in (host for host in stale if host.ordered_at < since):
                host.ask_for_summary()

    def _diagnosis(self, now: float) -> Diagnosis:
        led, found = self.led, self.evaluator.diagnose(self.led.id, now)
        if self._awaits_histories(found, now):
            return self._undecided
        for each in () if found.undecided else led.comparer.differing:
            each.judged_at = min(each.judged_at, now)
        mismatches = tuple(each for each in found.findings if policy_of(each.kind).corrupts_results)
        if not mismatches and (found.findings or not found.undecided):
            for each in list(led.comparer.differing):
                if now - each.differed_since > _FOCUS_SECONDS + 2 * led.interval:
                    led.comparer.dismiss(each)
        if len(found.findings) == len(mismatches):
            self._found_at = None
            return found
        # A disagreement that the digests are about to show would explain the rest, and blame someone else.
        self._found_at = now if self._found_at is None else self._found_at
        is_early = led.comparer.is_comparing and now - self._found_at < 1.0 + led.interval
        return Diagnosis(found.job, mismatches, undecided=True) if is_early else found

    def _awaits_histories(self, found: Diagnosis, now: float) -> bool:
        """Only their hosts know where ranks parted, and a job's log gets an incident's first words alone."""
        before, self._histories_asked_at, awaited = self._histories_asked_at, {}, False
        for finding in found.findings:
            sequence = finding.focus.sequence if finding.focus else 0
            for track in compared_tracks(finding):
                key, known = (
                    (track.channel, track.rank.number, sequence),
                    track.channel.histories.get(track.rank.number),
                )
                if track.channel not in self.led.comparisons or (known and known.before == sequence):
                    continue
                if key not in before:
                    self.led.ask_for_history(track, sequence)
                self._histories_asked_at[key] = before.get(key, now)
                is_fresh = now - self._histories_asked_at[key] < _HISTORY_SECONDS
                awaited = awaited or (is_fresh and finding.points_at == "code")
        return awaited

    def _end_if_over(self, now: Now) -> None:
        hosts, at = self.led.hosts.values(), now.monotonic
        patience = max(
            LOST_AFTER_SECONDS, 3 * self.led.heartbeat + connecting_seconds(self.led.job.world_size)
        )
        over = all(host.status.has_ended or at - host.heard_at > patience for host in hosts)
        if not over or not self._is_ready(at):
            return
        # The last summaries must have been compared, and any difference looked into.
        self._compare(at)
        self._advance(at)
        if self.led.comparer.is_comparing or self._machine.state is LeadState.COLLECTING:
            return
        if (verdict := self._verdict(at)) is not self._undecided or at - max(
            self._histories_asked_at.values(), default=NEVER
        ) > _HISTORY_SECONDS:
            self.evaluator.faults.update(verdict, now)
            self._machine.end(at)
            self.evaluator.end(now)
            self._accounting.publish(now, has_ended=True)
            self.carrier.end()
            for host in self.led.examined.values():
                host.wake()
