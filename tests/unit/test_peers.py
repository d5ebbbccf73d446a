import pytest

from rankwatch.proto import ring
from support.fleet import Fleet


def run(fleet, seconds, per_tick, **call):
    for _ in range(round(seconds * 10)):
        for _ in range(per_tick):
            for started in fleet.start(flags=None, **call):
                started.end(ring.WAITED)
        fleet.advance(0.1)


def test_traffic_does_not_grow_with_the_rate_of_collectives():
    sent = []
    for per_tick in (50, 500):
        fleet = Fleet(2, 2)
        run(fleet, 4, per_tick)
        before = fleet.bytes_sent
        run(fleet, 2, per_tick)
        sent.append(fleet.bytes_sent - before)
        assert (
            fleet.incidents == []
            and len(list(fleet[1].feed.rank.tracks[0].operations())) < 10 * per_tick + 200
        )
    assert sent[1] < 1.2 * sent[0]


@pytest.mark.parametrize("place", [1, 777, 3000])
def test_a_silent_mismatch_between_hosts_is_narrowed_down_to_its_operation(place):
    fleet = Fleet(3, 3).together(times=place - 1, flags=None)
    for rank in range(3):
        fleet[rank].start(reduce_op="max" if rank == 2 else "sum").end()
    fleet.together(times=3000 - place, flags=None)
    run(fleet, 2, 20)
    assert (fleet.verdict, fleet.incident.evidence.sequence) == (("mismatch", [2], []), place)
    assert (fleet.incident.mirrored, fleet.hosts[0].incidents[0].mirrored) == (True, False)
    run(fleet, 8, 20)
    fleet.start([0, 2])
    assert [(each.kind, each.open) for each in fleet.advance(4).incidents] == [
        ("absent", True),
        ("mismatch", True),
    ]


def test_uneven_all_to_all_balances_across_hosts():
    fleet = Fleet(4, 2)
    for _ in range(30):
        for rank in range(4):
            fleet[rank].start("all_to_all", send_splits=[rank + 1] * 4, receive_splits=[1, 2, 3, 4]).end()
        fleet.advance(0.1)
        assert not any(judge.led.alert for judge in fleet.hosts[0].sidecar.leadership.running())


def test_receives_that_are_larger_than_their_messages_are_no_incident_across_hosts():
    fleet = Fleet(2, 2)
    for _ in range(150):
        fleet[0].start("send", peer=1, elements=3).end()
        fleet[1].start("recv", peer=0, elements=9).end()
        fleet.advance(0.1)
    assert fleet.incidents == [] and not fleet.hosts[0].sidecar.leadership.running()[0].led.alert
