"""Jobs in which nothing happens, and the merged stacks of all ranks."""

import io

import pytest
from rich.console import Console

from rankwatch.present.terminal.incident import job_stacks
from support.fleet import Fleet
from support.sim import Host, Sim


def resting(sim):
    for relay in sim.relays.values():
        relay.working = False
    return sim.together().advance(0.1)


@pytest.mark.parametrize("make", [Sim, lambda: Fleet(4, 2)])
def test_the_odd_stack_out_is_a_suspect(make):
    sim = resting(make())
    assert sim.advance(11.5).incidents == []
    assert sim.advance(1.5).verdict == ("idle", [], [])
    for rank in range(4):
        sim[rank].inspect("load.py:7" if rank == 2 else "lock.py:3", "train.py:9")
    assert sim.advance(1).verdict == ("idle", [], [2])
    assert sim.incident.summary.endswith(": ranks 0-1,3 are at lock.py:3 in f; rank 2 is at load.py:7 in f.")
    assert sim.train(1).incident.close_reason == "job_moved_on"


def test_one_rank_at_work_is_progress():
    sim = resting(Sim())
    sim[3].working = True
    assert sim.advance(30).incidents == []


def test_a_relay_of_the_first_release_cannot_tell():
    assert Sim().together().advance(30).incidents == []


def test_a_pause_that_the_job_came_back_from_raises_the_threshold():
    sim = resting(Sim()).advance(10).together()
    assert sim.advance(29).incidents == []
    assert sim.advance(2).verdict[0] == "idle"


def test_a_chosen_threshold_stands():
    sim = resting(Sim(host=Host(idle_after=3))).advance(2.5).together()
    assert sim.advance(3.5).incident.severity == "warning"
    assert sim.advance(12).incident.severity == "critical"
    assert resting(Sim(idle_after_seconds=20)).advance(19).incidents == []


def test_a_wait_is_no_pause_and_sharpens_the_incident():
    sim = resting(Sim()).advance(13)
    sim.start([0, 1, 2])
    assert sim.advance(1).incidents[0].close_reason == "job_moved_on"
    assert sim.advance(30).verdicts == [("absent", [3]), ("idle", [])]


def test_what_cannot_be_watched_is_named():
    sim = resting(Sim())
    sim[1].batch.blind_spots.append("it calls torchcomms")
    assert "does not see on rank 1: it calls torchcomms" in sim.advance(13).incident.advice


def test_stacks_are_dated_and_taken_again():
    sim = Sim()
    sim.start([0, 1, 2])
    sim.advance(2.2)[3].inspect("load.py:7")
    first = sim.advance(0.1).incident.evidence.ranks[0].inspection.taken_at
    assert 0 < sim.host.clock.wall - first < 1
    sim.advance(5.2)[3].inspect("save.py:8")
    assert "save.py:8" in sim.advance(0.1).incident.summary and not sim.incident.gathering
    assert sim.incident.evidence.ranks[0].inspection.taken_at > first + 5


def test_a_thousand_ranks_fit_one_screen_on_any_host():
    fleet, answers = Fleet(1_000, 4).advance(0.5), []
    host = fleet.hosts[-1]
    host.sidecar.member_of(fleet[999].run).request_stacks("test", answers.append, host.now)
    fleet.advance(0.3)
    for rank in range(1, 1_000):
        fleet[rank].inspect(*(f"train.py:{rank if rank % 20 == 7 else 5000}" for _ in range(30)))
    (stacks,) = fleet.advance(8) and answers
    assert (len(stacks.groups[0].ranks), stacks.unanswered) == (949, [0])
    console = Console(file=io.StringIO(), width=120)
    for part in job_stacks("train", stacks, everything=False):
        console.print(part)
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 48 and any("more places: see --all" in line for line in lines)
