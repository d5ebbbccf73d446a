"""Jobs that handle a signal to stop."""

import pytest

from support.fleet import Fleet
from support.sim import PEER_LOST_TEXT, Sim

on_one_host_and_two = pytest.mark.parametrize("make", [Sim, lambda: Fleet(4, 2)])


def signalled(sim):
    sim.train(0.5)
    for relay in sim.relays.values():
        relay.signal()
    return sim


@on_one_host_and_two
def test_ranks_that_stay_and_disagree_are_not_excused(make):
    sim = signalled(make())
    sim.start([0], "barrier")
    sim.start([1, 2, 3])
    assert sim.advance(2.5).verdict == ("mismatch", [0], [])
    for rank in range(4):
        sim[rank].die(-9)
    assert sim.advance(5).verdict == ("mismatch", [0], [])


@on_one_host_and_two
def test_ranks_that_disagree_on_their_way_out_are(make):
    sim = signalled(make())
    calls = [*sim.start([0], "barrier"), *sim.start([1, 2, 3])]
    sim.advance(0.5)[3].raise_and_exit("KeyboardInterrupt: ")
    for call in calls[:3]:
        call.fail(PEER_LOST_TEXT)
        call.relay.raise_and_exit(f"RuntimeError: gloo {PEER_LOST_TEXT}")
    assert sim.advance(5).incidents == []


@on_one_host_and_two
def test_a_rank_that_never_comes_to_the_last_checkpoint_is_absent(make):
    sim = signalled(make())
    sim.start([0, 1, 3], "barrier")
    assert sim.advance(3).verdict == ("absent", [2], [])
    sim[2].die(-15)
    assert sim.advance(4).verdict == ("absent", [2], [])


def test_those_who_stay_for_a_rank_that_left_get_an_incident_without_a_culprit():
    sim = signalled(Sim(backend="nccl"))
    sim[2].die(-15)
    sim.start([0, 1, 3], "barrier")
    assert sim.advance(1.5).incidents == []
    assert sim.advance(1).verdict == ("absent", [], [2])
    assert "told to stop and rank 2 left" in sim.incident.summary


@on_one_host_and_two
@pytest.mark.parametrize(("seconds", "expected"), [(0.5, []), (3, [("exited", [1])]), (30, [("exited", [])])])
def test_progress_ends_a_cancellation_until_the_grace_period_may_be_over(make, seconds, expected):
    sim = signalled(make()).train(seconds)
    sim[1].die(-9)
    for call in sim.start([0, 2, 3]):
        call.fail(PEER_LOST_TEXT)
    assert sim.advance(3).verdicts == expected


def test_finishing_a_long_step_is_no_progress():
    sim = Sim()
    for relay in sim.relays.values():
        relay.steps = 5
    signalled(sim).train(10)[1].die(-9)
    assert sim.advance(3).incidents == []
