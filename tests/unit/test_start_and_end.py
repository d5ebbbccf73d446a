"""Jobs that go wrong as they initialise, or as most of their ranks finish."""

import pytest

from support.fleet import Fleet
from support.sim import PEER_LOST_TEXT, Relay, Sim

LAUNCHED = {"local_ranks": range(4), "switched_on_by_environment": True}


def initialise(*relays):
    return [relay.start("init_process_group") for relay in relays]


def test_two_processes_that_claim_one_rank_are_one_mismatch():
    sim = Sim(4, watched=[0, 1], **LAUNCHED)
    rivals = Sim(4, host=sim.host, watched=[0, 1], first_pid=7000, **LAUNCHED)
    initialise(sim[0], sim[1], rivals[0], rivals[1])
    assert sim.advance(20).verdict == ("mismatch", [], [0, 1]) and len(sim.host.incidents) == 1
    assert "pid 5000 on node-0 and pid 7000" in sim.incident.evidence.notes[0]
    assert [run.name for run in sim.host.sidecar.runs.current()] == ["train"]


def test_the_lead_finds_a_rank_that_two_hosts_claim():
    fleet = Fleet(6, 3, watched=[0, 1, 2, 3])
    fleet.host_of = lambda rank: fleet.hosts[2]
    for rank in (2, 3):
        rival = fleet.relays[rank + 2] = Relay(
            fleet, rank, placement={"rank": rank, "host": "other", "pid": 1}
        )
        rival.batch.membership.CopyFrom(fleet[0].batch.membership)
    for relay in fleet.relays.values():
        relay.start()
    assert fleet.advance(8).verdict == ("mismatch", [], [2, 3])


def test_ranks_that_are_still_starting_are_not_absent():
    sim = Sim(4, watched=[0], **LAUNCHED)
    initialise(sim[0])
    sim[0].peers_starting, sim[0].working = True, False
    assert sim.advance(40).incidents == []
    sim[0].peers_starting = False
    assert sim.advance(2.5).verdict == ("absent", [1, 2, 3], [])


def test_other_hosts_get_longer_to_start():
    sim = Sim(4, watched=[0, 1], local_ranks=[0, 1])
    initialise(sim[0], sim[1])
    assert sim.advance(11).incidents == []
    assert sim.advance(2).verdict == ("absent", [], [2, 3])


def again(sim, ranks):
    for rank in ranks:
        sim[rank].leave("DESTROYED")
        sim[rank].die(still_running=True)
    return Sim(4, host=sim.advance(0.1).host, port=2, watched=ranks, **LAUNCHED)


def test_a_second_initialisation_that_hangs_says_nothing_of_hardware():
    second = again(Sim(**LAUNCHED).together(), [0, 1, 2, 3])
    initialise(*second.relays.values())
    (incident,) = second.advance(20).host.incidents
    assert (incident.kind, incident.points_at) == ("stuck", "neither") and "new port" in incident.advice


@pytest.mark.parametrize(("goes_on", "kind"), [(True, "exited"), (False, "absent")])
def test_a_rank_that_misses_the_second_initialisation_is_one_incident(goes_on, kind):
    first = Sim(**LAUNCHED).together()
    first[3].working = False
    first.start([3] * goes_on)
    second = again(first, [0, 1, 2])
    initialise(*second.relays.values())
    assert [(each.kind, each.culprits) for each in second.advance(20).host.incidents] == [(kind, [3])]


@pytest.mark.parametrize("make", [Sim, lambda: Fleet(4, 2)])
def test_the_one_that_goes_on_is_the_odd_one_out_however_slowly_the_rest_leave(make):
    sim = make().train(0.5)
    (call,) = sim.start([0], "barrier", call_site="eval.py:3 in load")
    sim[1].finish()
    call.fail(PEER_LOST_TEXT)
    assert sim.advance(3).verdict == ("exited", [], [0, 1])
    sim[2].finish()
    sim[3].finish()
    assert sim.advance(1).verdict == ("exited", [0], []) and "eval.py:3 in load" in sim.incident.advice


def test_of_two_ranks_either_may_be_wrong():
    sim = Sim(2).together()
    sim[1].finish()
    sim.start([0])
    assert sim.advance(3).verdict == ("exited", [], [0, 1])


def test_the_rest_of_the_job_breaks_the_tie_in_a_pair():
    sim = Sim(groups={"a": [0, 1], "b": [2, 3]}).together()
    sim[1].finish()
    sim.start([0], group="a")
    sim.train(3, "b")[2].finish()
    sim[3].finish()
    assert sim.advance(3).verdict == ("exited", [1], [])


def test_a_wait_that_ends_just_before_the_job_does_has_its_whole_length():
    sim = Sim()
    calls = sim.start([0, 1, 2])
    for call in [*calls, *sim.advance(30).start([3])]:
        call.end()
    for relay in sim.relays.values():
        relay.finish()
    incident = sim.advance(1).incident
    assert (incident.close_reason, round(incident.evidence.waited_seconds)) == ("job_moved_on", 30)


def test_two_worlds_of_one_at_the_same_address_are_two_jobs():
    first = Sim(1)
    Sim(1, host=first.host, first_pid=6000)
    assert first.advance(5).host.incidents == [] and len(first.host.sidecar.runs.current()) == 2
