"""What a restart of the sidecar, or a suspension of the job, must leave as it was."""

import os
import pickle

import pytest

from rankwatch.daemon.evaluate.carrying import CARRIED_MODULES
from rankwatch.daemon.incidents.carryovers import CarryoverFiles, Carryovers
from rankwatch.daemon.model.suspensions import in_common
from support.fleet import Fleet
from support.pace import finish, report_of, step, steps
from support.sim import Host, Sim

INF = float("inf")


@pytest.fixture
def restart(tmp_path):
    """Gives `restart.host`. With `keeps=False` it is an upgrade, after which nothing is carried over."""
    files = [CarryoverFiles(tmp_path, CARRIED_MODULES)]

    def again(keeps=True):
        files[0].close()
        files[0] = CarryoverFiles(tmp_path, CARRIED_MODULES)
        again.host.restart(files[0] if keeps else Carryovers())

    again.host = Host(carryovers=files[0])
    yield again
    files[0].close()


@pytest.fixture(params=["restart", "suspension"])
def interrupted(request, restart):
    sim = Sim(3, host=restart.host)
    return sim, restart if request.param == "restart" else lambda: sim.suspend(120)


def test_a_straggler_stays(interrupted):
    sim, interrupt = interrupted
    first = steps(sim, 60, late={1: 0.1}).incident
    interrupt()
    for _ in range(70):
        step(sim, late={1: 0.1})
        assert sim.incident.open and 28 <= int(sim.incident.summary.split("%")[0].split()[-1]) <= 35
    assert sim.incident.id == first.id and sim.incident.lost_seconds == pytest.approx(13, abs=1)
    assert report_of(finish(sim)).split.waits == pytest.approx(13, abs=0.5)


def test_a_rank_that_pauses_now_and_then_stays_a_straggler(interrupted):
    sim, interrupt = interrupted
    for number in range(10):
        step(steps(sim, 25), late={1: 1.5})
        if number == 6:
            assert sim.verdict == ("straggler", [1], [])
            interrupt()
    assert sim.incident.open and "about every" in sim.incident.summary


def test_a_slowdown_stays_and_still_says_where_the_time_goes(interrupted):
    sim, interrupt = interrupted
    first = steps(steps(sim, 50), 90, transfer=0.2).incident
    interrupt()
    later = steps(sim, 80, transfer=0.2).incident
    assert (later.id, later.open, later.summary) == (first.id, True, first.summary)
    assert "into collectives" in later.summary


def test_after_an_upgrade_a_job_goes_on_from_its_stored_attempt(restart):
    sim = steps(Sim(3, host=restart.host), 60, late={1: 0.1})
    first = sim.incident
    restart(keeps=False)
    report = report_of(finish(steps(sim, 100, late={1: 0.1})))
    assert sim.incident.id == first.id and report.split.waits == pytest.approx(16, abs=0.7)


def test_a_hang_that_began_while_no_sidecar_ran_is_not_the_one_before(restart):
    sim = steps(Sim(3, host=restart.host), 5)
    waiting = sim.start([0, 2])
    sim.advance(40)
    for operation in [*waiting, sim[1].start()]:
        operation.end()
    sim.start([0, 2])
    restart()
    second, first = sim.advance(8).incidents
    assert (first.open, second.open, first.lost_seconds) == (False, True, pytest.approx(40, abs=0.3))


def test_jobs_keep_their_names_whichever_comes_back_first(restart):
    sims = [Sim(2, host=restart.host, port=port, first_pid=port) for port in (1000, 2000)]
    sims[0].advance(3)
    restart.host.jobs.reverse()
    restart()
    assert [sim[0].run.name for sim in sims] == ["train", "train-2"]


@pytest.mark.parametrize("content", [b"", b"not a pickle", pickle.dumps(os.getpid)])
def test_a_carryover_that_is_damaged_or_foreign_is_passed_over(tmp_path, content, caplog):
    files = CarryoverFiles(tmp_path, CARRIED_MODULES)
    files.save("run", {"name": "train"})
    files.close()
    assert files.load("run") == {"name": "train"}
    next(tmp_path.glob("running/*/run")).write_bytes(content)
    assert files.load("run") is None and "cannot be read" in caplog.text


def test_a_suspension_uses_up_no_expected_wait():
    sim = steps(Sim(3), 5)
    sim[0].expect("evaluation", 20)
    sim.start([1, 2])
    assert not sim.advance(5).suspend(60).advance(13).incidents
    assert sim.advance(4).verdict == ("absent", [0], [])


def test_a_suspended_job_is_not_idle_and_learns_no_longer_pause():
    sim = Sim(2)
    for relay in sim.relays.values():
        relay.working = False
    assert not steps(sim, 5).advance(5).suspend(600).advance(5).incidents
    assert not steps(sim, 5).advance(11).incidents
    assert sim.advance(22).verdict == ("idle", [], [])


def test_a_job_that_is_killed_while_it_is_suspended_has_that_part():
    sim = steps(Sim(2), 20)
    for relay in sim.relays.values():
        relay.silent = True
    assert report_of(sim.advance(20)).attempts[0].suspended
    for relay in sim.relays.values():
        relay.feed.close(sim.host.now)
    assert report_of(sim).split.suspended == pytest.approx(23, abs=0.5)


def test_a_host_that_loses_its_lead_keeps_what_the_lead_had_counted():
    fleet = steps(Fleet(4, 2), 30, late={0: 0.1})
    before = report_of(fleet).split.waits
    fleet.cut_off.add(1)
    assert before > 2 and report_of(steps(fleet, 30)).split.waits == pytest.approx(before, abs=0.1)


@pytest.mark.parametrize(
    ("parts", "common"),
    [
        ([([(1, 5)], None), ([(2, 3), (4, INF)], None)], [(2, 3), (4, 5)]),
        ([([(1, 5)], None), ([], None)], []),
        ([([(1, 5)], None), ([], 8)], []),
        ([([(4, INF)], None), ([], 2)], [(4, INF)]),
        ([([(1, 3)], 6), ([(1, INF)], 5)], [(1, 3)]),
    ],
)
def test_a_job_is_suspended_only_while_all_that_is_left_of_it_is(parts, common):
    assert in_common(parts) == common
