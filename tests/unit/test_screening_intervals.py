"""A silent mismatch is named although hosts report only every 16 s, far more seldom than in any job."""

import random

import pytest

from rankwatch.common import limits
from rankwatch.daemon.cluster.lead import led_job, screen
from support.fleet import Fleet
from support.sim import TICK

SIZE, HOSTS = 24, 12
GROUPS = {"across": list(range(1, SIZE, 2)), "within": [18, 19]}
HEARTBEAT = 16.0
OPERATIONS_PER_SECOND = 60


class PacedFleet(Fleet):
    """A host that is not examined reports only in its turn, or when it has something urgent."""

    def __init__(self, *arguments, **options):
        self.turns = {}
        self.ever_suspected = set()
        self._urgent = set()
        super().__init__(*arguments, **options)

    def _exchange(self, host):
        for reporter in host.sidecar.reporters():
            reporter.send_now = lambda: self._urgent.add(host)
            if host in self.turns:
                led, stream = self._streams[reporter]
                is_wanted = stream.urgent or stream.member in led.examined or host in self._urgent
                if not is_wanted and host.now < self.turns[host]:
                    return
                self.turns[host] = host.now + HEARTBEAT
        self._urgent.discard(host)
        super()._exchange(host)

    def train(self, seconds, group="0"):
        for _ in range(round(seconds / TICK)):
            self.together(group=group, times=round(OPERATIONS_PER_SECOND * TICK)).advance(TICK)
            self.ever_suspected |= {rank for each in self.host.incidents for rank in each.suspects}
        return self


@pytest.mark.parametrize(
    ("group", "odd", "odd_turn", "delay"),
    [
        pytest.param("across", 19, 0, 0.1, id="its host reports long before the majority"),
        pytest.param("0", 18, 15, 0.1, id="its host tells the lead before any other has passed a cut"),
        pytest.param("0", 19, 0, 0.95, id="only its host sees it, and must remember until the vote"),
        pytest.param("within", 19, 15, 0.95, id="its host tells the lead late"),
    ],
)
def test_a_mismatch_that_the_job_runs_past(monkeypatch, group, odd, odd_turn, delay):
    monkeypatch.setattr(limits, "MAX_EXAMINED_RANKS", 16)
    monkeypatch.setattr(screen, "SAMPLED_HOSTS", 2)
    monkeypatch.setattr(led_job, "HEARTBEATS_PER_SECOND", HOSTS / HEARTBEAT)
    monkeypatch.setattr(random, "uniform", lambda low, high: low + (high - low) * delay)
    fleet = PacedFleet(SIZE, HOSTS, groups=GROUPS, backend="nccl").train(6, group)
    fleet.turns = {host: host.now + (8 if host is fleet.hosts[1] else 22) for host in fleet.hosts}
    fleet.turns[fleet.host_of(odd)] = fleet.host_of(odd).now + 8 + odd_turn
    usual = [rank for rank in fleet.groups[group] if rank != odd]
    for each in fleet.start([odd], group=group, elements=9) + fleet.start(usual, group=group):
        each.end()
    (incident,) = fleet.train(30, group).host.incidents
    named = ([], [18, 19]) if group == "within" else ([odd], [])
    assert (incident.kind, incident.culprits, incident.suspects) == ("mismatch", *named)
    assert fleet.host.ever_blamed <= {odd} and fleet.ever_suspected == set(incident.suspects)
