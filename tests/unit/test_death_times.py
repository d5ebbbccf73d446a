"""When a relay says that its trainer died. Too late, and the launcher's clean-up looks like the cause."""

import os
import subprocess
import time
from types import SimpleNamespace

import pytest

from rankwatch.client.relay import trainer as trainer_module
from rankwatch.client.relay.trainer import Trainer
from rankwatch.common.handover import Descriptors
from rankwatch.diagnosis.model.departures import RELAY_LAG
from rankwatch.hooks.ring.recorder import Recorder
from rankwatch.hooks.ring.relay_process import make_ring
from rankwatch.proto import ring as layout


class Watched:
    """A real process, and a relay whose clock and looks the test decides."""

    def __init__(self):
        self.now = time.monotonic()
        self.ring, ring_fd = make_ring()
        os.close(ring_fd)
        self.process = subprocess.Popen(["sleep", "600"])
        self.fds = os.pidfd_open(self.process.pid), *os.pipe2(os.O_NONBLOCK)
        self.announced_ns = self.now_ns()

    def now_ns(self):
        return int(self.now * 1e9)

    def start_relay(self):
        descriptors = Descriptors(self.fds[0], self.fds[1], self.fds[1])
        return Trainer(self.process.pid, self.ring, descriptors, self.announced_ns)

    def beat(self):
        self.ring.words[layout.POLLED_NS] = self.now_ns()

    def die(self):
        self.process.kill()
        self.process.wait()
        return self.now


@pytest.fixture
def watched(monkeypatch):
    made = Watched()
    monkeypatch.setattr(trainer_module, "start_thread", lambda name, work: None)
    monkeypatch.setattr(trainer_module, "time", SimpleNamespace(monotonic_ns=made.now_ns))
    yield made
    made.die()
    for fd in made.fds:
        os.close(fd)


def dated(relay):
    relay.look()
    return relay.end.time_ns / 1e9


@pytest.mark.parametrize("late", [0.0, 0.09, 0.15, 0.29, 5.0])
def test_a_death_is_dated_within_the_lag_however_late_the_relay_looks(watched, late):
    relay = watched.start_relay()
    watched.now += 1
    relay.look()
    watched.beat()
    died_at = watched.die()
    watched.now += late
    assert dated(relay) == pytest.approx(died_at, abs=RELAY_LAG)


@pytest.mark.parametrize("lived", [0.01, 0.4])
def test_a_death_before_the_relay_has_started_is_dated_too(watched, lived):
    watched.now += lived
    if lived > 0.05:
        watched.beat()
    died_at = watched.die()
    watched.now += 0.25
    assert dated(watched.start_relay()) == pytest.approx(died_at, abs=RELAY_LAG)


def test_a_rank_without_a_heartbeat_does_not_die_before_its_last_operation(watched):
    watched.now -= 2
    watched.announced_ns = watched.now_ns()
    relay, recorder = watched.start_relay(), Recorder(watched.ring)
    began = time.monotonic()
    recorder.start(recorder.new_lane("COLLECTIVE"), 1)
    watched.now = time.monotonic()
    died_at = watched.die()
    watched.now += 2
    assert began <= dated(relay) <= died_at + RELAY_LAG


def test_a_relay_that_looks_in_time_goes_by_its_own_clock(watched):
    relay = watched.start_relay()
    watched.now += 10
    relay.look()
    watched.now += 0.08
    died_at = watched.die()
    assert dated(relay) == pytest.approx(died_at, abs=1e-6)
