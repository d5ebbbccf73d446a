"""The wall clock may be wrong."""

import math

import pytest

from rankwatch.history.clock import Now, RetentionClock, SteadyClock
from support.pace import finish, steps
from support.sim import WALL, Sim

DAY = 24 * 3600


def errors(read, *stretches):
    """Each stretch has a length and the system clock's error. Gives the error read at each one's end."""
    found, at = [], 0
    for seconds, error in stretches:
        for _ in range(100):
            at += seconds / 100
            time = read(Now(at, WALL + at + error))
        found.append(round(time - WALL - at) if math.isfinite(time) else None)
    return found


@pytest.mark.parametrize(
    ("first", "stretches", "shown"),
    [
        (0, [(600, 0), (2, 40 * DAY), (1, 0), (50, -DAY), (20, -DAY)], [0, 0, 0, 0, -DAY]),
        (40 * DAY, [(2, 40 * DAY), (3, 0)], [40 * DAY, 0]),
    ],
)
def test_a_step_shows_only_once_it_has_lasted(first, stretches, shown):
    clock = SteadyClock(Now(0, WALL + first))
    assert errors(lambda now: clock.steadied(now).wall, *stretches) == shown


def test_records_age_at_most_twice_as_fast_as_time_passes():
    read = RetentionClock(Now(0, WALL + 40 * DAY)).wall_time
    stretches = (0.9 * DAY, 40 * DAY), (DAY, 0), (2 * DAY, 40 * DAY), (60, 0)
    assert errors(read, *stretches) == [None, 0, 2 * DAY, 0]


def test_history_still_expires_once_it_is_really_old():
    sim = steps(Sim(2), 5)
    sim.start([0])
    host = finish(sim.advance(3)).host
    for days, kept in ((29, 1), (2, 0)):
        host.now += days * DAY
        host.tick()
        assert (len(host.incidents), len(list(host.sidecar.registry.attempts))) == (kept, kept)


def test_an_incident_keeps_its_length_when_the_clock_is_set(monkeypatch):
    sim = steps(Sim(2), 5)
    waiting = sim.start([0])
    sim.advance(10)
    monkeypatch.setattr("support.sim.WALL", WALL + 40 * DAY)
    for operation in (*waiting, sim.advance(10)[1].start()):
        operation.end()
    incident = sim.advance(1).incident
    assert incident.closed_at - incident.opened_at == pytest.approx(18, abs=0.5)
