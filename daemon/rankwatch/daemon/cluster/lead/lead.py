"""HostRuns the checks on a whole job. Hosts send details only while something is wrong somewhere."""

from __future__ import annotations

import time
from collections.abc import MutableSequence
from typing import Any

from rankwatch.daemon.checks import UNDECIDED, Finding, Verdict, diagnose
from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.straggler import check_straggler
from rankwatch.daemon.checks.unreachable import check_unreachable
from rankwatch.daemon.clock import Now
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.incidents.tracker import IncidentTracker
from rankwatch.daemon.model.reconcile import align
from rankwatch.daemon.model.snapshot import NEVER, Channel
from rankwatch.daemon.sources.relay.runs import LOST_AFTER_SECONDS
from rankwatch.proto.v1.query_pb2 import Incident

MAX_FOCUSES = 16
MAX_HURRIED = 64  # hosts that have a wait of their own speak unasked
MAX_PUBLISHED = 16
# With more hosts than this, their copies of an incident have its long lists of ranks cut.
MAX_HOSTS_WITH_WHOLE_COPIES = 64
RANKS_IN_A_CUT_COPY = 64

# How long hosts get to find a lead that has just started.
_ASSEMBLY_SECONDS = 4.0
_CALM_SECONDS = 2.0
_REPORTING_SECONDS = 0.5
_RANKS_SUMMED_PER_SECOND = 1_500
_FOCUS_SECONDS = 2.0
# The checks of a huge job take at most this share of the lead's time while something is wrong.
_CHECKING_SHARE = 0.5
# And this share while nothing is wrong, or nothing has changed since a verdict.
_RECHECKING_SHARE = 0.1
_LONGEST_REST_SECONDS = 5.0


class Judge:
    def __init__(self, led: LedJob, registry: IncidentRegistry) -> None:
        self.led = led
        self.ended_at: float | None = None
        self._registry = registry
        self._faults = IncidentTracker(led, registry, on_saved=self._publish)
        self._stragglers = IncidentTracker(led, registry, about_pace=True, on_saved=self._publish)
        self._check_at = self._recheck_at = self._compare_at = self._troubled_at = NEVER
        self._comparing = False
        self._alert_since: float | None = None
        self._ripe_at: float | None = None
        self._found_at: float | None = None

    @property
    def trackers(self) -> tuple[IncidentTracker, IncidentTracker]:
        return self._faults, self._stragglers

    def check(self, now: Now) -> None:
        led, at = self.led, now.monotonic
        self._alert_since = (self._alert_since or at) if led.alert else None
        # A huge job's details and its verdict come first.
        busy = led.is_huge and at - (self._alert_since or NEVER) < led.job.stall_after
        if busy:
            self._comparing = False
        elif at >= self._compare_at:
            self._compare_at = at + min(led.interval / 2, 0.5)
            self._compare(at)
        self._follow_trouble(at)
        if at < self._check_at or (at < self._recheck_at and not led.has_new_details):
            if led.alert:
                self._faults.update(UNDECIDED, now)  # stacks may have come
            return
        began = time.process_time()
        verdict = self._verdict(at)
        self._faults.update(verdict, now)
        if not busy and led.attribution.settle(
            at, slice_seconds=max(1.0, led.job.world_size / _RANKS_SUMMED_PER_SECOND)
        ):
            led.job.lateness = led.attribution.lateness(at)
        ending = any(host.done for host in led.hosts.values()) or verdict is not None
        self._stragglers.update(
            UNDECIDED if ending else check_straggler(led.job, self._stragglers.culprits), now
        )
        cost = time.process_time() - began
        self._check_at = at + min(cost / _CHECKING_SHARE, _LONGEST_REST_SECONDS) if not busy else NEVER
        self._recheck_at = (
            at + cost / _RECHECKING_SHARE if isinstance(verdict, Finding) or not led.alert else NEVER
        )
        self._end_if_over(now)

    def _compare(self, now: float) -> None:
        led = self.led
        live = {host for host in led.hosts.values() if led.is_live(host, now)}
        busy = {each for each in led.unsettled if each.advance(live.__contains__, now)}
        self._comparing = bool(busy)
        led.unsettled = {each for each in led.unsettled if each in busy or not each.is_settled}
        led.watched_ranks = sum(len(host.ranks) for host in led.hosts.values() if host in live or host.done)

    def _follow_trouble(self, now: float) -> None:
        led = self.led
        focuses: dict[Channel, int] = {}
        found = [(each.channel, each.differs_at) for each in led.unsettled if each.differs_at is not None]
        for channel, sequence in [
            *found,
            *(item for host in led.hosts.values() for item in host.disagreements.items()),
        ]:
            if channel in focuses or len(focuses) < MAX_FOCUSES:
                focuses[channel] = min(sequence, focuses.get(channel, sequence))
        if focuses or any(host.troubled for host in led.hosts.values()):
            self._troubled_at = now
        alert = now - self._troubled_at < _CALM_SECONDS
        if (alert, focuses) != (led.alert, led.focuses):
            led.focuses = focuses
            led.want_details(alert)
            self._check_at = self._recheck_at = NEVER

    def _verdict(self, now: float) -> Verdict:
        led, job = self.led, self.led.job
        if len(job.ranks) < job.world_size and now - job.first_heard_at < _ASSEMBLY_SECONDS:
            return UNDECIDED
        if not led.alert:
            return check_unreachable(CheckContext(job, now), None)
        if not self._has_details(now):
            return UNDECIDED
        if led.has_new_details:
            led.has_new_details = False
            self._prepare(now)
        if not led.focuses and not any(host.ripe for host in led.hosts.values()):
            self._ripe_at = None
            return check_unreachable(CheckContext(job, now), None)
        # Ranks are judged as of the oldest report, so all hosts must have spoken since.
        self._ripe_at = self._ripe_at or now - _REPORTING_SECONDS
        if quiet := [h for h in led.hosts.values() if led.is_live(h, now) and h.heard_at < self._ripe_at]:
            for host in quiet if len(quiet) <= MAX_HURRIED or now - self._ripe_at > 2 else ():
                if host.ordered_at < self._ripe_at:
                    host.hurry()
            return UNDECIDED
        verdict = diagnose(job, now)
        if isinstance(verdict, Finding) and verdict.kind == "mismatch":
            return verdict
        if verdict is not UNDECIDED:
            for comparison in led.unsettled:
                if (
                    comparison.differs_at is not None
                    and now - comparison.differed_since > _FOCUS_SECONDS + 2 * led.interval
                ):
                    comparison.dismiss()
        if not isinstance(verdict, Finding):
            self._found_at = None
            return verdict
        # A disagreement that the digests are about to show would explain it, and blame someone else.
        self._found_at = now if self._found_at is None else self._found_at
        return UNDECIDED if self._comparing and now - self._found_at < 1.0 + led.interval else verdict

    def _has_details(self, now: float) -> bool:
        """From every host whose ranks the checks would take to be reporting."""
        patience = self.led.job.silent_after
        return all(
            host.detailed_epoch == host.epoch
            or now - host.heard_at > patience
            or (host.done and not host.connected)
            for host in self.led.hosts.values()
        )

    def _prepare(self, now: float) -> None:
        """The details hold operations around each focus, and around the oldest unfinished ones."""
        align(self.led.job)
        for channel in self.led.job.channels.values():
            if channel in self.led.focuses:
                channel.agreed = self.led.focuses[channel] - 1
            elif channel.tracks:
                channel.agreed = min(track.settled_until for track in channel.tracks.values())
            if channel.disagreed_since is None or channel.disagreed_at != channel.agreed + 1:
                channel.disagreed_since, channel.disagreed_at = now, channel.agreed + 1

    def _end_if_over(self, now: Now) -> None:
        led, at = self.led, now.monotonic
        over = all(host.done or at - host.heard_at > LOST_AFTER_SECONDS for host in led.hosts.values())
        assembled = (
            len(led.job.ranks) == led.job.world_size or at - led.job.first_heard_at > _ASSEMBLY_SECONDS
        )
        if not over or not assembled:
            return
        # The last summaries must have been compared, and any difference looked into.
        self._compare(at)
        self._follow_trouble(at)
        if not self._comparing and self._has_details(at):
            self._faults.update(self._verdict(at), now)
            self.ended_at, led.finished = at, True
            for tracker in self.trackers:
                tracker.end(now)
            for host in led.hosts.values():
                host.wake()

    def _publish(self, incident: Incident) -> None:
        led = self.led
        copy = _cut(incident) if len(led.hosts) > MAX_HOSTS_WITH_WHOLE_COPIES else incident
        led.published.pop(incident.id, None)
        data = led.published[incident.id] = copy.SerializeToString()
        if len(led.published) > MAX_PUBLISHED:
            del led.published[next(iter(led.published))]
        for host in led.hosts.values():
            if host.connected and not host.is_own:
                host.incidents[incident.id] = data
                if len(host.incidents) > MAX_PUBLISHED:
                    del host.incidents[next(iter(host.incidents))]
                if copy is incident:  # many hosts get it with their next orders instead
                    host.wake()


def _cut(incident: Incident) -> Incident:
    copy = Incident()
    copy.CopyFrom(incident)
    evidence = copy.evidence
    del evidence.chain[:-8]
    lists: list[MutableSequence[Any]] = [
        copy.waiting,
        *(s.ranks for s in evidence.sides),
        *(s.hosts for s in evidence.sides),
    ]
    lists += [each for link in evidence.chain for each in (link.waiters, link.awaited)]
    for ranks in [*lists, *(each.ranks for each in evidence.consequences)]:
        del ranks[RANKS_IN_A_CUT_COPY:]
    evidence.notes.append(
        f"{len(incident.waiting):,} ranks wait. This copy cuts long lists; the lead has them whole."
    )
    return copy
