"""Leads one job: compares its hosts' digests, and has it evaluated while something is wrong."""

from __future__ import annotations

import time

from rankwatch.daemon.checks import UNDECIDED, Finding, Verdict
from rankwatch.daemon.checks.kinds import policy_of
from rankwatch.daemon.clock import Now
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.cluster.lead.state import LeadState
from rankwatch.daemon.evaluate.job import JobEvaluator
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.model.snapshot import NEVER, Channel
from rankwatch.daemon.sources.relay.runs import LOST_AFTER_SECONDS

MAX_FOCUSES = 16
MAX_HOSTS_ASKED = 64  # hosts that have a wait of their own report unasked

# How long hosts get to find a lead that has just started.
_ASSEMBLY_SECONDS = 4.0
_ASK_ALL_SECONDS = 2.0
_RANKS_SUMMED_PER_SECOND = 1_500
_FOCUS_SECONDS = 2.0
# The checks of a huge job take at most this share of the lead's time while something is wrong.
_CHECKING_SHARE = 0.5
# And this share while nothing is wrong, or nothing has changed since a verdict.
_RECHECKING_SHARE = 0.1
_LONGEST_REST_SECONDS = 5.0


class Lead:
    def __init__(self, led: LedJob, registry: IncidentRegistry) -> None:
        self.led = led
        self.evaluator = JobEvaluator(led, led.attribution, registry, led.publisher.publish)
        self._machine = led.machine
        self._check_at = self._recheck_at = self._compare_at = NEVER
        self._is_comparing = False  # some digests are still to come
        self._details_taken = 0
        self._found_at: float | None = None

    @property
    def ended_at(self) -> float | None:
        return self._machine.ended_at

    def check(self, now: Now) -> None:
        led, at = self.led, now.monotonic
        # A huge job's details and its verdict come first.
        busy = led.is_huge and at - self._machine.collecting_since < led.job.stall_after
        if busy:
            self._is_comparing = False
        elif at >= self._compare_at:
            self._compare_at = at + min(led.interval / 2, 0.5)
            self._compare(at)
        self._advance(at)
        if at >= self._check_at and (at >= self._recheck_at or self._details_taken != led.details_received):
            self._evaluate(now, busy)
            self._end_if_over(now)
        elif self._machine.state.wants_details:
            self.evaluator.faults.update(UNDECIDED, now)  # stacks may have come

    def _evaluate(self, now: Now, busy: bool) -> None:
        led, at, began = self.led, now.monotonic, time.process_time()
        verdict = self._verdict(at)
        self.evaluator.faults.update(verdict, now)
        if not busy:
            self.evaluator.attribute_waits(at, max(1.0, led.job.world_size / _RANKS_SUMMED_PER_SECOND))
        ending = verdict is not None or any(host.status.has_ended for host in led.hosts.values())
        self.evaluator.stragglers.update(UNDECIDED if ending else self.evaluator.straggler(), now)
        cost = time.process_time() - began
        is_settled = isinstance(verdict, Finding) or not self._machine.state.wants_details
        self._check_at = NEVER if busy else at + min(cost / _CHECKING_SHARE, _LONGEST_REST_SECONDS)
        self._recheck_at = at + cost / _RECHECKING_SHARE if is_settled else NEVER

    def _compare(self, now: float) -> None:
        led = self.led
        live = {host for host in led.hosts.values() if host.is_live(now, led.job.silent_after)}
        busy = {each for each in led.unsettled if each.advance(live.__contains__, now)}
        self._is_comparing = bool(busy)
        led.unsettled = {each for each in led.unsettled if each in busy or not each.is_settled}
        led.count_watched(live, now)

    def _advance(self, now: float) -> None:
        led, focuses, wanted = self.led, self._focuses(), self._machine.state.wants_details
        self._machine.advance(bool(focuses), focuses != led.focuses, now)
        if (self._machine.state.wants_details, focuses) != (wanted, led.focuses):
            led.ask_anew(focuses)
            self._check_at = self._recheck_at = NEVER

    def _focuses(self) -> dict[Channel, int]:
        found = [
            (each.channel, each.differs_at) for each in self.led.unsettled if each.differs_at is not None
        ]
        found += [item for host in self.led.hosts.values() for item in host.disagreements.items()]
        focuses: dict[Channel, int] = {}
        for channel, sequence in found:
            if channel in focuses or len(focuses) < MAX_FOCUSES:
                focuses[channel] = min(sequence, focuses.get(channel, sequence))
        return focuses

    def _verdict(self, now: float) -> Verdict:
        led, state = self.led, self._machine.state
        if not self._is_assembled(now) or state is LeadState.COLLECTING:
            return UNDECIDED
        if state.wants_details and self._details_taken != led.details_received:
            self._details_taken = led.details_received
            self.evaluator.take_details(led.focuses, now)
        if state is LeadState.REFRESHING:
            self._ask_stale_hosts(now)
            return UNDECIDED
        return self._diagnosis(now) if state is LeadState.DIAGNOSING else self.evaluator.silence(now)

    def _ask_stale_hosts(self, now: float) -> None:
        stale, since = self._machine.stale_hosts(now), self._machine.fault_at or now
        if len(stale) <= MAX_HOSTS_ASKED or now - since > _ASK_ALL_SECONDS:
            for host in (host for host in stale if host.ordered_at < since):
                host.ask_for_summary()

    def _diagnosis(self, now: float) -> Verdict:
        led, verdict = self.led, self.evaluator.fault(now)
        if isinstance(verdict, Finding) and policy_of(verdict.kind).corrupts_results:
            return verdict
        for each in led.unsettled if verdict is not UNDECIDED else ():
            if each.differs_at is not None and now - each.differed_since > _FOCUS_SECONDS + 2 * led.interval:
                each.dismiss(now)
        if not isinstance(verdict, Finding):
            self._found_at = None
            return verdict
        # A disagreement that the digests are about to show would explain it, and blame someone else.
        self._found_at = now if self._found_at is None else self._found_at
        return UNDECIDED if self._is_comparing and now - self._found_at < 1.0 + led.interval else verdict

    def _is_assembled(self, now: float) -> bool:
        job = self.led.job
        return len(job.ranks) == job.world_size or now - job.first_heard_at >= _ASSEMBLY_SECONDS

    def _end_if_over(self, now: Now) -> None:
        hosts, at = self.led.hosts.values(), now.monotonic
        over = all(host.status.has_ended or at - host.heard_at > LOST_AFTER_SECONDS for host in hosts)
        if not over or not self._is_assembled(at):
            return
        # The last summaries must have been compared, and any difference looked into.
        self._compare(at)
        self._advance(at)
        if not self._is_comparing and self._machine.state is not LeadState.COLLECTING:
            self.evaluator.faults.update(self._verdict(at), now)
            self._machine.end(at)
            self.evaluator.end(now)
            for host in hosts:
                host.wake()
