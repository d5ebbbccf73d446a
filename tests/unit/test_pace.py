"""Slowdowns, and stragglers by what they cost."""

import pytest

from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import step, steps
from support.sim import Sim


@pytest.fixture(params=["one host", "two hosts"])
def sim(request):
    return Sim(4) if request.param == "one host" else Fleet(4, 2)


def test_a_job_that_becomes_twice_as_slow_says_since_when_and_where(sim):
    steps(steps(sim, 100), 70, compute=0.4)
    assert sim.incidents == []
    assert steps(sim, 15, compute=0.4).verdict == ("slowdown", [], [])
    summary = sim.incident.summary
    assert 95 <= int(summary.split()[2].rstrip(",")) <= 104
    assert "400 ms instead of 200 ms, 100% longer; the time goes between collectives" in summary
    assert not steps(sim, 60).incident.open and sim.incident.lost_seconds == pytest.approx(17, rel=0.1)
    assert "which cost 17 s" in sim.incident.summary


def test_time_that_goes_into_a_collective_is_traced_to_its_group_and_op(sim):
    steps(steps(sim, 60, transfer=0.1), 70, transfer=0.4)
    assert "into collectives, most of all all_reduce on default_pg" in sim.incident.summary


def test_a_quarter_slower_is_no_slowdown():
    assert steps(steps(Sim(2), 40, compute=0.4), 120, compute=0.5).incidents == []


@pytest.mark.parametrize("each", [1, 30])
def test_evaluations_are_no_slowdown(each):
    """One long pause, or short ones among the steps."""
    sim = steps(Sim(2, stall_after_seconds=60), 60)
    for _ in range(each):
        steps(sim.advance(60 / each), 20)
    assert sim.incidents == []


def test_steps_beside_a_background_checkpoint_are_no_slowdown():
    sim = steps(Sim(2), 60)
    sim[0].batch.checkpoints.add(time_ns=sim.host.stamp(), thread="saver", operation="save", phase="write")
    assert steps(sim, 100, compute=0.4).incidents == []


def test_what_one_rank_causes_is_a_straggler_and_no_slowdown(sim):
    assert steps(steps(sim, 60), 110, late={3: 0.2}).verdicts == [("straggler", [3])]


def test_a_straggler_does_not_hide_a_slowdown_of_all():
    sim = steps(steps(Sim(3), 60, compute=0.4, late={1: 0.1}), 40, compute=0.9, late={1: 0.1})
    assert sim.verdicts == [("slowdown", []), ("straggler", [1])]


def pausing(sim, times, rank=lambda _: 1):
    for index in range(times):
        step(steps(sim, 14, compute=0.1), compute=0.1, late={rank(index): 1.5})
    return sim


def test_a_rank_that_pauses_now_and_then_is_named_with_its_cost(sim):
    assert pausing(sim, 3).incidents == []
    assert pausing(sim, 4).verdict == ("straggler", [1], [])
    assert "for 1.50 s about every 3." in sim.incident.summary
    assert not steps(sim, 100).incident.open and sim.incident.lost_seconds == pytest.approx(10.5, rel=0.05)


def test_ranks_that_pause_by_turns_are_not_accused():
    assert pausing(Sim(2), 20, rank=lambda index: index // 2 % 2).incidents == []


def test_a_closed_straggler_says_what_it_cost_and_not_its_last_sample(sim):
    steps(steps(steps(sim, 20), 100, late={2: 0.1}), 100)
    assert not sim.incident.open and sim.incident.lost_seconds == pytest.approx(10, rel=0.05)
    assert 30 <= int(sim.incident.summary.split("cost ")[1].split("%")[0]) <= 35


@pytest.mark.parametrize("trains_there", [False, True])
def test_a_side_threads_waits_count_only_if_that_thread_trains(trains_there):
    sim = Sim(4, groups={"side": [0, 1, 2, 3]})
    for _ in range(60):
        early = sim.start([1, 2, 3], group="side", background=True)
        sim.advance(0.4) if trains_there else steps(sim, 4, compute=0.1)
        for each in [*early, sim[0].start(group="side", background=True)]:
            each.end(ring.WAITED)
    assert sim.verdicts == [("straggler", [0])] * trains_there


@pytest.mark.parametrize("pause", [1.9, 5])
def test_the_end_of_one_long_wait_opens_no_straggler(pause):
    sim = Sim(3)

    def slightly_late(times):
        for _ in range(times):
            early = sim.advance(0.1).start([0, 2])
            sim.host.now += 0.002
            for each in [*early, sim[1].start()]:
                each.end(ring.WAITED)

    slightly_late(100)
    step(sim, late={1: pause})
    slightly_late(100)
    assert "straggler" not in [each.kind for each in sim.incidents]


@pytest.mark.parametrize("differs", [True, False])
def test_stack_samples_show_where_a_straggler_spends_its_extra_time(differs):
    sim = Sim(3)
    for index in range(150):
        step(sim, late={1: 0.1})
        for rank, relay in sim.relays.items():
            while rank in relay.feed.wanted_inspections:
                relay.inspect("data.py:7" if differs and rank == 1 and index % 3 else "train.py:10")
    assert sim.incident.advice.startswith("Rank 1 spends its extra time at data.py:7 in f: ") == differs


def test_an_incident_has_its_step_and_its_hosts(sim):
    steps(sim, 12).start([0, 1, 2])
    assert (sim.advance(3).incident.step, sim.incident.hosts) == (12, ["node-0"])


def test_a_straggler_that_then_hangs_keeps_its_own_cost():
    sim = steps(steps(Sim(4), 20), 60, late={2: 0.1})
    before = sim.incident.lost_seconds
    sim.start([0, 1, 3])
    costs = [{each.kind: each.lost_seconds for each in sim.advance(1).incidents} for _ in range(20)]
    assert costs[-1]["absent"] == pytest.approx(20, abs=1.1)
    assert [each["straggler"] for each in costs] == pytest.approx([before] * 20, abs=1)
