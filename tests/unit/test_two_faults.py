"""One fault is one incident, and two faults are two."""

import pytest

from support.fleet import Fleet
from support.sim import PEER_LOST_TEXT, TIMEOUT_TEXT, Sim

GROUPS = {"a": [0, 1, 2], "b": [3, 4, 5], "all": list(range(6))}


@pytest.fixture(params=[1, 3])
def sim(request):
    return (Sim(6, groups=GROUPS) if request.param == 1 else Fleet(6, 3, groups=GROUPS)).train(0.3)


def differ(sim, group, odd, finish=True, **fields):
    for rank in GROUPS.get(group, range(6)):
        call = sim[rank].start(
            group=group, **({"reduce_op": "max"} | fields if rank == odd else {"reduce_op": "sum"})
        )
        if finish:
            call.end()
    return sim.advance(1)


def test_a_hang_after_a_silent_mismatch_opens_and_closes_on_its_own(sim):
    differ(sim, "0", odd=1)
    calls = sim.start([0, 1, 3, 4, 5], group="all")
    assert sim.advance(3).verdicts == [("absent", [2]), ("mismatch", [1])]
    for call in [*calls, *sim.start([2], group="all")]:
        call.end()
    assert [(each.kind, each.open) for each in sim.train(1, "all").incidents] == [
        ("absent", False),
        ("mismatch", True),
    ]


def test_a_death_after_a_silent_mismatch(sim):
    differ(sim, "0", odd=1).train(0.5, "all")[4].die(-9)
    for call in sim.start([0, 1, 2, 3, 5], group="all"):
        call.fail(PEER_LOST_TEXT)
    assert sim.advance(3).verdicts == [("exited", [4]), ("mismatch", [1])]


def test_the_hang_that_a_shift_ends_in_is_part_of_the_mismatch(sim):
    differ(sim, "0", odd=1, call_site="train.py:40 in log").train(0.5)
    sim.start([1])
    assert sim.advance(5).verdict == ("mismatch", [1], [])


def test_a_mismatch_that_hangs_hides_no_absent_rank(sim):
    differ(sim, "a", odd=0, finish=False).start([3, 5], group="b")
    assert sim.advance(3).verdicts == [("absent", [4]), ("mismatch", [0])]


@pytest.mark.parametrize("finish", [True, False])
def test_two_mismatches(sim, finish):
    differ(differ(sim, "a", 0, finish), "b", 5, finish)
    assert sim.advance(3).verdicts == [("mismatch", [0]), ("mismatch", [5])]


def test_one_rank_that_differs_in_two_groups_is_one_fault(sim):
    differ(differ(sim, "a", 0), "all", 0)
    assert sim.advance(3).verdict == ("mismatch", [0], [])
    assert [place.group for place in sim.incident.evidence.recurrences] == ["all"]


def test_stalls_that_begin_together_at_one_line_are_one(sim):
    sim.start([0, 1], group="a")
    sim.start([3, 4], group="b")
    assert sim.advance(3).verdict == ("absent", [2, 5], [])


def test_stalls_that_begin_apart_are_two_also_once_their_waits_meet():
    sim = Sim(7, groups={"a": [0, 1, 2], "b": [3, 4, 5]})
    sim.start([0, 1], group="a")
    sim.train(4, "b").start([3, 4], group="b")
    assert sim.advance(3).verdicts == [("absent", [2]), ("absent", [5])]
    sim.start([6])
    assert sim.advance(3).verdicts == [("absent", [2]), ("absent", [5])]
    assert all(each.open for each in sim.incidents)


def test_a_later_crash_of_ranks_that_trained_on(sim):
    sim[0].raise_and_exit("ValueError: first")
    sim.train(3, "b")[4].raise_and_exit("KeyError: second")
    assert sim.advance(3).verdicts == [("exited", [0]), ("exited", [4])]


@pytest.mark.parametrize("signalled", [True, False])
def test_ranks_that_a_launcher_ends_after_a_timeout_elsewhere_are_no_fault(sim, signalled):
    calls = sim.start([0, 1], group="a")
    sim.train(4, "b")
    for call in calls:
        call.fail(TIMEOUT_TEXT)
        call.relay.raise_and_exit(f"RuntimeError: gloo {TIMEOUT_TEXT}")
    sim.train(1, "b")
    for rank in (3, 2, 4, 5):
        if signalled:
            sim[rank].signal()
        sim[rank].die(-15 if signalled else -9)
        sim.advance(0.5)
    assert sim.advance(5).verdict == ("absent", [2], [])


def test_each_of_two_hangs_that_overlap_has_its_own_cost():
    sim = Sim(4, groups={"a": [0, 1], "b": [2, 3]}).together(group="a").together(group="b")
    sim.start(group="a", call_site="first.py:1 in f")
    waits = sim.advance(10).start([2], group="b")
    for each in [*waits, *sim.advance(5).start([3], group="b")]:
        each.end()
    sim.train(5, group="b")
    costs = {each.kind: each.lost_seconds for each in sim.incidents}
    assert costs == pytest.approx({"stuck": 20, "absent": 5}, abs=1)
