"""Under Slurm, a host has the name that `sbatch --exclude` knows."""

import socket

import pytest

from rankwatch.daemon.serve.status import describe_sidecar
from rankwatch.history.host_ranking import rank_hosts
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.hooks import identity
from support.sim import Host, Relay, Sim


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "ip-10-0-0-7.internal")
    for name in ("SLURMD_NODENAME", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


def placement(monkeypatch, **environment):
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        return identity.hello("here", 1, 2, True)["placement"]


def job_with(where, host, **options):
    sim = Sim(2, host=host, watched=[0], backend="nccl", **options)
    sim.relays[1] = Relay(sim, 1, placement=where)
    return sim.train(1)


def test_a_sidecar_outside_the_job_lists_and_takes_the_name_that_slurm_gives(monkeypatch):
    host, where = Host(), placement(monkeypatch, SLURMD_NODENAME="gpu-7", SLURM_JOB_ID="12")
    assert describe_sidecar(host.sidecar, ADMINISTRATOR).host == "ip-10-0-0-7.internal"
    sim = job_with(where, host)
    sim[1].raise_and_exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    assert [
        each.host for each in rank_hosts(sim.advance(2).incidents, [], 3, lambda _: True) if each.exclude
    ] == ["gpu-7"]
    assert describe_sidecar(host.sidecar, ADMINISTRATOR).host == "gpu-7"
    by_hand = job_with(placement(monkeypatch), host, name="by hand", port=29501, first_pid=9000)
    assert by_hand[1].feed.rank.placement.host == "gpu-7"


def test_a_sidecar_inside_the_job_has_that_name_from_the_start(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu-7")
    assert describe_sidecar(Host().sidecar, ADMINISTRATOR).host == "gpu-7"


def test_the_flag_goes_before_slurm(monkeypatch):
    host = Host(host_name="chosen")
    sim = job_with(placement(monkeypatch, SLURMD_NODENAME="gpu-7", SLURM_JOB_ID="12"), host)
    assert describe_sidecar(host.sidecar, ADMINISTRATOR).host == sim[1].feed.rank.placement.host == "chosen"


def test_a_pod_is_still_known_by_its_own_name(monkeypatch):
    where = placement(monkeypatch, SLURMD_NODENAME="gpu-7", KUBERNETES_SERVICE_HOST="10.0.0.1")
    assert (where["host"], where["pod"]) == ("gpu-7", "ip-10-0-0-7.internal")
