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
    assert fleet.incidents == [] and not fleet.has_sent_details


def test_receives_that_are_larger_than_their_messages_are_no_incident_across_hosts():
    fleet = Fleet(2, 2)
    for _ in range(150):
        fleet[0].start("send", peer=1, elements=3).end()
        fleet[1].start("recv", peer=0, elements=9).end()
        fleet.advance(0.1)
    assert fleet.incidents == [] and not fleet.has_sent_details


def send(fleet, times, sent=3, **expected):
    for _ in range(times):
        fleet[0].start("send", peer=1, elements=sent).end()
        fleet[1].start("recv", peer=0, elements=9, **expected).end()
        fleet.advance(0.1)


@pytest.mark.parametrize("fault", [{"dtype": "int32"}, {"sent": 10}], ids=str)
def test_a_message_that_does_not_fit_is_found_after_many_larger_receives(fault):
    fleet = Fleet(2, 2)
    send(fleet, 200)
    send(fleet, 10, sent=9)
    send(fleet, 1, **fault)
    send(fleet, 20, sent=9)
    assert fleet.verdict == ("mismatch", [], [0, 1]) and fleet.incident.evidence.sequence == 211


@pytest.mark.parametrize("call", [{"op": "all_reduce"}, {"op": "broadcast", "root": 3}], ids=str)
def test_a_host_that_reports_the_end_of_a_stall_late_is_not_stuck(call):
    fleet = Fleet(4, 2).together()
    waiting = fleet.start([0, 1, 2], **call)
    assert fleet.advance(6).verdict == ("absent", [3], [])
    fleet[0].silent = fleet[1].silent = True
    for started in [*waiting, fleet[3].start(**call)]:
        started.end()
    fleet.together(times=10).advance(0.5)
    fleet[0].silent = fleet[1].silent = False
    assert (fleet.advance(3).verdict, fleet.incident.open) == (("absent", [3], []), False)


def test_a_stuck_device_is_named_although_an_earlier_cut_has_healed():
    fleet = Fleet(4, 2, backend="nccl").together().advance(1)
    fleet.cut_off = {1}
    fleet.advance(3).reconnect().advance(3)
    for started in fleet.start(flags=0)[:3]:
        started.end()
    fleet.start(flags=0)
    assert [(each.kind, each.culprits) for each in fleet.advance(3).incidents if each.open] == [
        ("stuck", [3])
    ]


def test_a_stuck_device_is_named_although_a_host_is_cut_off_later():
    fleet = Fleet(4, 2, backend="nccl").together().advance(1)
    for started in fleet.start(flags=0)[1:]:
        started.end()
    fleet.advance(4).cut_off = {1}
    fleet.advance(3).reconnect().advance(3)
    assert [(each.kind, each.culprits) for each in fleet.incidents if each.open] == [("stuck", [0])]


@pytest.mark.parametrize("alerted", [False, True])
@pytest.mark.parametrize("finishers", [[2, 3], [0, 1], [0], [2], [1, 2, 3]], ids=str)
def test_a_link_that_is_cut_in_the_middle_of_a_collective_accuses_nobody(finishers, alerted):
    fleet = Fleet(4, 2).together().advance(1)
    started = fleet.start()
    # After a wait of this length, the lead has each rank's details up to the cut.
    fleet.advance(1.5 if alerted else 0.1)
    for rank in finishers:
        started[rank].end()
    fleet.advance(0.1).cut_off = {1}
    fleet.advance(6)
    assert [host.incidents[0].kind for host in fleet.hosts] == ["unreachable"] * 2

    # The sidecars find each other before the job's own connections send again.
    incident = fleet.reconnect().advance(3).hosts[0].incidents[0]
    behind = [rank for rank in range(4) if rank not in finishers]
    assert (incident.kind, incident.suspects, incident.open) == ("stuck", behind, True)
    for rank in behind:
        started[rank].end()
    assert not any(each.open for each in fleet.advance(3).incidents)
    assert fleet.host.ever_blamed == set()
