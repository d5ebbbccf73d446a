"""The states of a lead, and all that moves it between them."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.status import Alarm
from rankwatch.diagnosis.model.snapshot import NEVER, Job

_CALM_SECONDS = 2.0
# A summary this old when a fault is reported is recent enough.
_RECENT_SECONDS = 0.5


class LeadState(enum.Enum):
    MONITORING = enum.auto()  # no alarm and no difference: hosts send only digests
    COLLECTING = enum.auto()  # details are wanted, and some hosts have yet to send them
    STANDING_BY = enum.auto()  # the details are in, and no host has reported a fault
    REFRESHING = enum.auto()  # one has, and some hosts have not reported since
    DIAGNOSING = enum.auto()  # the checks run on the details
    ENDED = enum.auto()  # until a host connects again

    @property
    def wants_details(self) -> bool:
        return self not in (LeadState.MONITORING, LeadState.ENDED)


class LeadStateMachine:
    def __init__(self, job: Job, hosts: Mapping[str, Host]) -> None:
        self.state = LeadState.MONITORING
        self.collecting_since = NEVER  # when it last left MONITORING
        self.fault_at: float | None = None
        self.ended_at: float | None = None
        self._job = job
        self._hosts = hosts
        self._alarm_at = NEVER

    def advance(self, has_focus: bool, focus_changed: bool, now: float) -> None:
        """A focus is an operation at which hosts, or the members on one, disagree."""
        alarms = (host.status.alarm for host in self._hosts.values())
        alarm = Alarm.FAULT if has_focus else max(alarms, default=Alarm.NONE)
        self._alarm_at = now if alarm else self._alarm_at
        if now - self._alarm_at >= _CALM_SECONDS:
            self.state, self.collecting_since, self.fault_at = LeadState.MONITORING, NEVER, None
        elif self.state is LeadState.MONITORING:
            self.state, self.collecting_since = LeadState.COLLECTING, now
        elif focus_changed or not self.has_details(now):
            self.state = LeadState.COLLECTING
        elif alarm is not Alarm.FAULT:
            self.state, self.fault_at = LeadState.STANDING_BY, None
        else:
            self.fault_at = self.fault_at or now - _RECENT_SECONDS
            self.state = LeadState.REFRESHING if self.stale_hosts(now) else LeadState.DIAGNOSING

    def end(self, now: float) -> None:
        self.state, self.ended_at = LeadState.ENDED, now

    def resume(self) -> None:
        if self.state is LeadState.ENDED:
            self.state, self.ended_at = LeadState.MONITORING, None

    def has_details(self, now: float) -> bool:
        """From every host whose ranks the checks would take to be reporting."""
        return all(
            host.detailed_epoch == host.epoch
            or now - host.heard_at > self._job.silent_after
            or (host.status.has_ended and not host.connected)
            for host in self._hosts.values()
        )

    def stale_hosts(self, now: float) -> list[Host]:
        """Ranks are judged as of the oldest report, so all hosts must have reported since the fault."""
        since, patience = self.fault_at or NEVER, self._job.silent_after
        return [
            host for host in self._hosts.values() if host.heard_at < since and host.is_live(now, patience)
        ]
