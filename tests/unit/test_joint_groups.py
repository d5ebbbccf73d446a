"""Groups that join ranks of two jobs, as trainers and an inference server."""

import pytest

from support.sim import PEER_LOST_TEXT, Sim


@pytest.fixture
def jobs():
    trainers = Sim(2)
    server = Sim(2, host=trainers.host, name="serve", port=1, first_pid=9000)
    for place, relay in enumerate((trainers[0], server[0], server[1])):
        relay.join("weights", place, 3)
    for call in sync(trainers[0], server[0], server[1]):
        call.end()
    return trainers.together().advance(0.5), server.together()


def sync(*relays, **fields):
    return [relay.start("broadcast", "weights", root=0, **fields) for relay in relays]


def test_a_late_server_is_absent_in_its_own_job(jobs):
    trainers, server = jobs
    calls = sync(trainers[0], server[0])
    trainers.start([1])
    assert (server.advance(3).verdict, trainers.incidents) == (("absent", [1], []), [])
    incident = server.incident
    assert (incident.severity, incident.waiting) == ("warning", [0])
    assert "ranks 0 and 0 of train wait, holding up 1 more rank" in incident.summary
    assert {(side.job, *side.ranks) for side in incident.evidence.sides} == {
        ("serve", 1),
        ("serve", 0),
        ("train", 0),
    }
    for call in [*calls, *sync(server[1])]:
        call.end()
    assert not server.advance(0.5).incident.open


def test_waits_are_followed_on_into_the_other_job(jobs):
    trainers, server = jobs
    sync(server[0], server[1])
    trainers.start([0])
    assert (trainers.advance(3).verdict, server.incidents) == (("absent", [1], []), [])


def test_a_member_that_is_not_watched_is_someone_outside():
    trainers = Sim(2).together()
    trainers[0].join("weights", 0, 2)
    sync(trainers[0])
    trainers.start([1])
    assert trainers.advance(3).verdict == ("absent", [], [])
    assert "Rank 0 waits in broadcast on group weights for someone outside" in trainers.incident.summary


@pytest.mark.parametrize("finishes", [True, False])
def test_a_mismatch_across_jobs(jobs, finishes):
    trainers, server = jobs
    for call in [*sync(trainers[0], server[0]), *sync(server[1], dtype="float16")][: 3 * finishes]:
        call.end()
    assert (server.advance(3).verdict, trainers.incidents) == (("mismatch", [1], []), [])


def test_a_cycle_through_both_jobs_is_one_deadlock(jobs):
    trainers, server = jobs
    trainers[0].start("recv", "weights", peer=1)
    server[0].start("recv", "weights", peer=0)
    assert trainers.advance(3).verdict == ("deadlock", [], [0]) and server.incidents == []


def test_a_server_that_died_long_ago_is_named_when_it_is_missed():
    trainers = Sim(2).together()
    server = Sim(1, host=trainers.host, name="serve", port=1, first_pid=9000)
    trainers[0].join("weights", 0, 2)
    server[0].join("weights", 1, 2)
    server.advance(3)[0].die(-11)
    (call,) = sync(trainers.train(3)[0])
    call.fail(PEER_LOST_TEXT)
    assert (server.advance(3).verdict, trainers.incidents) == (("exited", [0], []), [])
