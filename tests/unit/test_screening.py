"""A job too large for all its details gets the verdicts of a small one. Here 32 ranks count as too many."""

import pytest

from rankwatch.common import limits
from rankwatch.daemon.cluster.lead import screened_job
from rankwatch.proto import ring
from support.fleet import Fleet

SIZE = 48
TENSOR = {f"tp{first // 4}": list(range(first, first + 4)) for first in range(0, SIZE, 4)}
DATA = {f"dp{place}": list(range(place, SIZE, 4)) for place in range(4)}


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RANKS_UNSCREENED", 32)
    monkeypatch.setattr(screened_job, "SAMPLED_HOSTS", 2)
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
    assert "ranks 0-36,38-47 wait" in fleet.incident.summary and len(examined(fleet)) < 8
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
    assert f"where {len(usual)} other ranks" in fleet.incident.summary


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
