"""A job that keeps making and destroying groups."""

import pytest

from rankwatch.diagnosis.model.prune import KEPT_CLOSED_GROUPS
from support.fleet import Fleet
from support.sim import Sim


def remake_groups(sim, names, members=(0, 1, 2, 3)):
    for name in map(str, names):
        sim.groups[name] = list(members)
        sim.together(group=name)
        for rank in members:
            sim[rank].close(name)
        sim.advance(0.1)


@pytest.mark.parametrize("hosts", [1, 2])
def test_destroyed_groups_are_forgotten_and_the_job_is_still_watched(hosts):
    sim = Sim() if hosts == 1 else Fleet(4, 2)
    remake_groups(sim.together(), range(1, 150))
    sim.advance(7)
    jobs = [sim[3].run.job, *(lead.led.job for lead in sim.host.sidecar.leadership.running())]
    assert [(len(job.groups), len(job.channels)) for job in jobs] == [(1 + KEPT_CLOSED_GROUPS,) * 2] * hosts
    assert len(sim[3].feed.rank.tracks) == 1 + KEPT_CLOSED_GROUPS and sim.incidents == []
    sim.start([0, 1, 3])
    assert sim.advance(4).verdict == ("absent", [2], [])


@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_that_destroyed_a_group_long_ago_are_not_called_absent_from_it(hosts):
    options = {"backend": "nccl", "groups": {"old": [0, 1, 2, 3]}}
    sim = (Sim(**options) if hosts == 1 else Fleet(4, 2, **options)).together()
    for started in sim.start(group="old", flags=0)[:3]:
        started.end()
        started.relay.close("old")
    remake_groups(sim, range(1, 120), members=(0, 1, 2))
    assert sim.advance(7).host.ever_blamed == {3}
