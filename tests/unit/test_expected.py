"""Waits that a job has marked as normal."""

import pytest

from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import finish, report_of, steps
from support.sim import Sim


@pytest.fixture(params=["one host", "two hosts"])
def sim(request):
    return Sim(4) if request.param == "one host" else Fleet(4, 2)


@pytest.mark.parametrize("marked", [[0], [1, 2, 3], [0, 1, 2, 3]], ids=["the work", "the wait", "both"])
def test_a_marked_wait_is_no_incident_and_costs_no_rank_anything(sim, marked):
    steps(sim, 10)
    for _ in range(3):
        for rank in marked:
            sim[rank].expect("evaluation", 60)
        waiting = sim.start([1, 2, 3], "barrier")
        sim.advance(6)[0].expect()
        for each in [*waiting, sim.advance(0.5)[0].start("barrier")]:
            each.end(ring.WAITED)
            each.relay.expect()
        steps(sim, 10)
    report = report_of(finish(sim))
    assert sim.incidents == [] and list(report.lost_to_ranks) == [] and report.split.hangs == 0
    assert [(each.label, round(each.seconds / 19)) for each in report.expected] == [("evaluation", 1)]


def test_past_its_limit_it_is_an_incident_that_says_so(sim):
    steps(sim, 10)[0].expect("evaluation", 5)
    sim.start([1, 2, 3], "barrier")
    assert sim.advance(4.8).incidents == []
    assert sim.advance(1).verdict == ("absent", [0], [])
    assert 'Rank 0 is past the 5.0 s that the job expects for "evaluation".' in sim.incident.evidence.notes


def test_a_rank_that_has_left_the_block_and_stays_away_is_absent(sim):
    steps(sim, 10)[0].expect("evaluation", 60)
    sim.start([1, 2, 3], "barrier")
    sim.advance(5)[0].expect()
    assert sim.advance(2.8).verdict == ("absent", [0], [])


def test_it_excuses_no_other_rank(sim):
    for rank in (0, 1, 3):
        steps(sim, 3)[rank].expect("evaluation", 60)
    sim.start([1, 3], "barrier")
    assert sim.advance(2.8).verdict == ("absent", [2], [])


def test_it_delays_no_deadlock_and_no_death():
    deadlocked, dying = (steps(Sim(3, groups={"other": [0, 1, 2]}), 5) for _ in range(2))
    for sim in (deadlocked, dying):
        for relay in sim.relays.values():
            relay.expect("evaluation", 600)
        sim.start([1, 2], "barrier")
    deadlocked[0].start(group="other")
    dying[0].die(-9)
    assert deadlocked.advance(2.3).verdict == ("deadlock", [0], [])
    assert dying.advance(1).verdict == ("exited", [0], [])


def test_a_job_is_not_idle_within_the_limit():
    sim = steps(Sim(2), 5)
    for relay in sim.relays.values():
        relay.working = False
    sim[0].expect("download", 30)
    assert sim.advance(29).incidents == [] and sim.advance(2).incident.kind == "idle"


def test_an_incident_and_the_report_agree_on_what_an_overrun_cost():
    sim = Sim(3).train(3)
    sim[1].expect("evaluation", 10)
    waits = sim.start([0, 2])
    sim.advance(16)
    sim[1].expect()
    for each in [*waits, *sim.start([1])]:
        each.end()
    sim.train(5)
    (attempt,) = sim.host.sidecar.registry.attempts
    assert sim.verdict == ("absent", [1], []) and not sim.incident.open
    assert [attempt.split.expected_waits, attempt.split.hangs] == pytest.approx([10, 6], abs=0.1)
    assert sim.incident.lost_seconds == pytest.approx(attempt.split.hangs)
    assert sim.incident.evidence.waited_seconds == pytest.approx(16, abs=0.3)
