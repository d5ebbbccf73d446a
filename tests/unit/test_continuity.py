"""What a restart of the sidecar, or a suspension of the job, must leave as it was."""

import os
import pickle

import pytest

from rankwatch.daemon.evaluate.carrying import CARRIED_MODULES
from rankwatch.diagnosis.model.suspensions import suspensions_of
from rankwatch.history.attempts import Attempts
from rankwatch.history.carryovers import CarryoverFiles, Carryovers
from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import finish, report_of, step, steps
from support.sim import Host, Sim

INF = float("inf")


@pytest.fixture
def restart(tmp_path):
    """Gives `restart.host`. With `keeps=False` it is an upgrade, after which nothing is carried over."""
    files = [CarryoverFiles(tmp_path, CARRIED_MODULES)]

    def again(keeps=True, down=1.0):
        files[0].close()
        files[0] = CarryoverFiles(tmp_path, CARRIED_MODULES)
        again.host.restart(files[0] if keeps else Carryovers(), down)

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


@pytest.mark.parametrize("killed_after", [None, 10, 60, 110])
def test_a_straggler_that_has_ended_has_its_whole_cost_and_no_twin(restart, killed_after):
    sim = steps(steps(Sim(3, host=restart.host), 80, compute=0.1), 200, compute=0.1, late={1: 0.1})
    for number in range(180):
        step(sim, compute=0.1)
        if number == killed_after:
            restart(down=2.0)
    assert (sim.incident.open, sim.incident.lost_seconds) == (False, pytest.approx(20, abs=1))
    assert sim.incident.summary.startswith("Rank 1 held")


def test_a_killed_sidecar_has_stored_nearly_all_of_a_hang(restart):
    saved = {}
    restart.host.sidecar.registry.attempts = Attempts(save=saved.__setitem__)
    sim = steps(Sim(3, host=restart.host), 5)
    sim.start([0, 2])
    (incident,) = sim.advance(17).host.sidecar.registry.sinks.saved.values()
    (attempt,) = saved.values()
    assert [incident.incident.lost_seconds, attempt.split.hangs] == pytest.approx([16, 16], abs=1.1)


def test_a_frozen_hosts_time_is_a_hang_that_is_charged_to_nobody():
    fleet = steps(Fleet(4, 2), 20)
    waiting = fleet.start([0, 1])
    fleet[2].silent = fleet[3].silent = True
    fleet.advance(30)
    for operation in (*waiting, *fleet.start([2, 3])):
        operation.end()
    fleet.advance(0.3)
    for rank in (2, 3):
        fleet[rank].was_suspended(30.3)
        fleet[rank].silent = False
    report = report_of(steps(fleet, 10))
    (incident,) = fleet.incidents
    assert (incident.kind, incident.severity, list(report.lost_to_ranks)) == ("unreachable", "critical", [])
    assert [incident.lost_seconds, report.split.hangs] == pytest.approx([30, 30], abs=0.5)


@pytest.mark.parametrize(("skew", "suspended", "hangs"), [(1, 22, 0), (6, 20, 12)])
def test_hosts_that_stop_and_go_on_apart_do_not_train_meanwhile(skew, suspended, hangs):
    fleet = steps(Fleet(2, 2), 20)
    for rank, pause in ((0, skew), (1, 20)):
        fleet[rank].silent = True
        fleet.advance(pause)
    for rank in (0, 1):
        fleet[rank].was_suspended(20 + skew)
        fleet[rank].silent = False
        fleet.advance(skew)
    split = report_of(steps(fleet, 20)).split
    assert [split.suspended, split.hangs] == pytest.approx([suspended, hangs], abs=0.3)
    assert bool(fleet.incidents) == bool(hangs) and not fleet.host.ever_blamed


def test_after_an_upgrade_a_job_goes_on_from_its_stored_attempt(restart):
    sim = steps(Sim(3, host=restart.host), 60, late={1: 0.1})
    first = sim.incident
    restart(keeps=False)
    report = report_of(finish(steps(sim, 100, late={1: 0.1})))
    assert sim.incident.id == first.id and report.split.waits == pytest.approx(16, abs=0.7)


@pytest.mark.parametrize("seconds", [2.5, 40])
def test_a_hang_that_began_while_no_sidecar_ran_is_not_the_one_before(restart, seconds):
    sim = steps(Sim(3, host=restart.host), 5)
    waiting = sim.start([0, 2])
    sim.advance(seconds)
    for operation in [*waiting, sim[1].start()]:
        operation.end()
    sim.start([0, 2])
    restart()
    second, first = sim.advance(8).incidents
    assert (first.open, second.open, first.lost_seconds) == (False, True, pytest.approx(seconds, abs=0.3))


@pytest.mark.parametrize("down", [1, 6])
def test_a_hang_whose_sidecar_dies_as_it_is_found_becomes_no_pause(restart, down):
    sim = steps(Sim(2, host=restart.host), 10)
    waiting = sim.start([0])
    sim[1].be_at("train.py:3 in read")
    while not sim.incidents:
        sim.advance(0.1)
    waited = sim.incident.evidence.waited_seconds
    restart(down=down)
    for operation in [*waiting, sim[1].start()]:
        operation.end(ring.WAITED)
    split = report_of(finish(steps(sim, 60))).split
    assert (split.hangs, split.pauses) == (pytest.approx(waited + down, abs=0.5), 0)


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
        ([([(1, 5)], None), ([(1.2, 5.4)], None), ([(0, 9)], None)], [(1, 5.4)]),
        ([([(1, 99.8)], None), ([(1, INF)], None)], [(1, INF)]),
        ([([(1, 5)], None), ([], None)], []),
        ([([(1, 5)], None), ([], 8)], []),
        ([([(4, INF)], None), ([], 2)], [(4, INF)]),
        ([([(1, 3)], 6), ([(1, INF)], 5)], [(1, 3)]),
    ],
)
def test_a_job_is_suspended_only_while_all_that_is_left_of_it_is(parts, common):
    assert suspensions_of(parts, 0.5, 100) == common
