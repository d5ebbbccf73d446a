"""The jobs that this sidecar leads, and who may report to them."""

from __future__ import annotations

import hmac
import logging
import math
import secrets

from rankwatch.common.limits import MAX_WORLD_SIZE
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.lead import Lead
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.evaluate.joints import JointGroups
from rankwatch.daemon.settings import Settings
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.runs import KEEP_ENDED_SECONDS, HostRuns
from rankwatch.daemon.sources.validation import NotAllowed, require, within
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.proto.membership import run_of
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.peer_pb2 import Introduction

MAX_LED_JOBS = 256
MAX_ENDED_LED_JOBS = 16

log = logging.getLogger(__name__)


class NotLedHere(NotAllowed):
    """Usual for a moment, when a peer is quicker than the relay of rank 0."""


class Leadership:
    def __init__(
        self, settings: Settings, registry: IncidentRegistry, runs: HostRuns, joints: JointGroups
    ) -> None:
        self.sidecar_id = secrets.token_hex(8)
        self.leads: dict[str, Lead] = {}
        self._settings = settings
        self._registry = registry
        self._runs = runs
        self._joints = joints

    def running(self) -> list[Lead]:
        return [lead for lead in self.leads.values() if lead.ended_at is None]

    def admit(self, told: Introduction, now: float) -> tuple[LedJob, Host]:
        if not hmac.compare_digest(run_of(told.secret).encode(), told.run.encode()):
            raise NotAllowed("the secret is not that of the job")
        if told.run not in self.leads:
            self._begin(told, now)
        lead = self.leads[told.run]
        host = lead.led.connect(told, told.sidecar == self.sidecar_id, now)
        for run in self._runs if host.is_own else ():
            if run.id == told.member:  # so that its incidents and its ranks have one name and owner
                lead.led.name, lead.led.owner = run.name, run.owner
        return lead.led, host

    def forget_ended(self, now: float) -> None:
        ended = [(lead.ended_at, key) for key, lead in self.leads.items() if lead.ended_at is not None]
        for index, (ended_at, key) in enumerate(sorted(ended, reverse=True)):
            if index >= MAX_ENDED_LED_JOBS or now - ended_at > KEEP_ENDED_SECONDS:
                del self.leads[key]

    def _owner(self, told: Introduction) -> Owner:
        """Anybody can make up a secret, so a job must be known on this host, or its peer be certified."""
        local = next((run.owner for run in self._runs if run.incident_key == told.run), None)
        if (owner := local or self._registry.owner_of(told.run)) is not None:
            return owner
        if self._settings.peer_tls != "mutual":
            raise NotLedHere("it leads only jobs with a rank on its host, unless it has --peer-tls mutual")
        return Owner(uid=told.owner.uid, user=short(told.owner.user), namespace=short(told.owner.namespace))

    def _begin(self, told: Introduction, now: float) -> None:
        owner = self._owner(told)
        require(told.world_size and told.job and told.member, "an Introduction needs a job, size and member")
        require(0 < told.stall_after_seconds < math.inf, "stall_after_seconds must be finite and above 0")
        require(0 <= told.idle_after_seconds < math.inf, "idle_after_seconds must be finite and not negative")
        within(told.world_size, MAX_WORLD_SIZE, "ranks in a job")
        within(len(self.running()) + 1, MAX_LED_JOBS, "jobs with one lead")
        led = LedJob(told, self._runs.host, now)
        led.owner = owner
        self.leads[told.run] = Lead(led, self._registry, self._joints)
        log.info("leading %s, a job of %d ranks", led.name, told.world_size)
