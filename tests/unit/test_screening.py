"""A job too large for all its details gets the verdicts of a small one. Here 32 ranks count as too many."""

import pytest

from rankwatch.common import limits
from rankwatch.daemon.cluster.lead import screen
from rankwatch.proto import ring
from support.fleet import Fleet
from support.pace import steps

SIZE = 48
TENSOR = {f"tp{first // 4}": list(range(first, first + 4)) for first in range(0, SIZE, 4)}
DATA = {f"dp{place}": list(range(place, SIZE, 4)) for place in range(4)}


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXAMINED_RANKS", 32)
    monkeypatch.setattr(screen, "SAMPLED_HOSTS", 2)
    fleet = Fleet(SIZE, 12, groups=TENSOR | DATA, backend="nccl").train(3)
    assert len(examined(fleet)) == 8
    return fleet


def examined(fleet):
    (lead,) = fleet.host.sidecar.leadership.leads.values()
    return lead.led.job.ranks


def verdict(fleet, seconds=4):
    """Every host has it."""
    fleet.advance(seconds)
    assert len({tuple(each.id for each in host.incidents) for host in fleet.hosts}) == 1
    return fleet.verdict


def all_but(*ranks):
    return [rank for rank in range(SIZE) if rank not in ranks]


def test_a_rank_that_is_absent_from_everyone(fleet):
    waiting = fleet.start(all_but(37))
    assert verdict(fleet) == ("absent", [37], []) and fleet.incident.waiting == all_but(37)
    assert len(examined(fleet)) < 8
    for each in [*waiting, fleet[37].start()]:
        each.end()
    assert not fleet.train(4).incident.open and len(examined(fleet)) == 8


def test_waits_are_followed_through_groups_and_messages(fleet):
    fleet.start([36, 38, 39], group="tp9")
    for name in ("dp0", "dp1", "dp2"):
        fleet.start([rank for rank in DATA[name] if rank // 4 != 9], group=name)
    for rank in (rank for rank in DATA["dp3"] if rank != 39):
        fleet[rank].start("recv", peer=rank + 4 if rank < 39 else rank - 4)
    assert verdict(fleet) == ("absent", [37], []) and fleet.incident.waiting == all_but(37)


def test_a_deadlock_is_judged_by_the_sizes_of_whole_classes(fleet):
    fleet.start([37], group="dp1")
    fleet.start(all_but(37))
    assert verdict(fleet) == ("deadlock", [37], []) and fleet.incident.waiting == all_but(37)


def test_an_even_deadlock_has_no_culprit(fleet):
    fleet.groups["other"] = fleet.groups["0"]
    fleet.start(range(24))
    fleet.start(range(24, SIZE), group="other")
    assert verdict(fleet) == ("deadlock", [], all_but())


def test_a_collective_that_nobody_finishes(fleet):
    fleet.start()
    assert verdict(fleet) == ("stuck", [], []) and fleet.incident.waiting == all_but()


def test_a_gpu_that_never_arrives(fleet):
    for each in fleet.start(flags=None):
        each.pending(ring.NOT_REACHED if each.relay.rank == 41 else ring.REACHED)
    assert verdict(fleet) == ("stuck", [41], []) and fleet.incident.waiting == all_but(41)


@pytest.mark.parametrize("group", ["0", "dp1"])
@pytest.mark.parametrize("odd", [[37], [1], [1, 5, 9]], ids=str)
@pytest.mark.parametrize("hangs", [False, True])
def test_a_mismatch_names_the_minority_of_all_members(fleet, group, odd, hangs):
    usual = [rank for rank in fleet.groups[group] if rank not in odd]
    started = fleet.start(odd, group=group, elements=9) + fleet.start(usual, group=group)
    if not hangs:
        for each in started:
            each.end()
        fleet.train(4, group)
    assert verdict(fleet) == ("mismatch", odd, [])
    assert [side.ranks for side in fleet.incident.evidence.sides] == [odd, usual]


@pytest.mark.parametrize("before", [0, 700])
def test_a_mismatch_is_found_although_its_group_is_never_used_again(fleet, before):
    for _ in range(10):
        fleet.together(group="dp1", times=before // 10).advance(0.1)
    for each in fleet.start([37], group="dp1", elements=9) + fleet.start(
        [*DATA["dp1"][:9], 41, 45], group="dp1"
    ):
        each.end()
    fleet.train(4)
    assert (verdict(fleet), fleet.incident.evidence.sequence) == (("mismatch", [37], []), before + 1)


@pytest.mark.parametrize("odd", [None, 37])
def test_the_splits_of_an_all_to_all_are_compared_between_hosts_that_are_not_examined(fleet, odd):
    members = DATA["dp1"]
    for turn in range(40):
        for rank in members:
            sent = [rank + 1 + (turn == 5 and rank == odd)] * len(members)
            fleet[rank].start(
                "all_to_all", "dp1", send_splits=sent, receive_splits=[n + 1 for n in members]
            ).end()
        fleet.advance(0.1)
    if odd:
        assert (verdict(fleet), fleet.incident.evidence.sequence) == (("mismatch", [odd], []), 6)
    else:
        assert fleet.advance(4).incidents == [] and len(examined(fleet)) == 8


def test_a_straggler_that_was_not_examined_is_named_with_its_host(fleet):
    steps(fleet, 45, compute=0.1, late={37: 0.2})
    assert fleet.verdict == ("straggler", [37], [])
    assert fleet.incident.evidence.ranks[0].placement.host == "node-4"


def test_a_death(fleet):
    fleet.start(all_but(37))
    fleet[37].die(-9)
    assert verdict(fleet) == ("exited", [37], [])


def test_a_host_that_is_cut_off_accuses_nobody(fleet):
    fleet.cut_off.add(9)
    fleet.start(all_but(36, 37, 38, 39))
    (incident,) = fleet.advance(14).host.incidents
    assert (incident.kind, incident.evidence.sides[0].ranks) == ("unreachable", [36, 37, 38, 39])
    assert not fleet.host.ever_blamed


def test_an_expected_wait_is_no_incident(fleet):
    fleet[37].expect("evaluation", 60)
    fleet.start([36, 38, 39], group="tp9")
    fleet.start(all_but(36, 37, 38, 39))
    assert fleet.advance(8).incidents == []


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_job_that_ends_has_no_incident(fleet, is_cancelled):
    for relay in fleet.relays.values():
        (relay.signal(), relay.die(-15)) if is_cancelled else relay.finish()
    assert fleet.advance(5).host.incidents == [] and not fleet.host.sidecar.leadership.running()
