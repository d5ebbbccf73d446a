"""Trainers' images and sidecars are upgraded apart, so the first release must work with today's."""

import os
import subprocess
from pathlib import Path

import pytest

from support.sidecar import verdict

FIRST_RELEASE = "b23b738"
ROOT = Path(__file__).parents[2]
FAULTS = [("wrong_reduction", "mismatch"), ("absent", "absent"), ("sigkill", "exited")]


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The variables with which a process imports it."""
    folder, parts = tmp_path_factory.mktemp("first-release"), ["proto", "hooks", "client", "daemon"]
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"needs a clone that has commit {FIRST_RELEASE}")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in parts)}


def is_of_the_first_release(sidecar):
    return not Path(f"{sidecar.socket}.fd").exists()


@pytest.mark.parametrize(("program", "kind"), FAULTS)
def test_its_hooks_and_relay_report_to_todays_sidecar(first_release, sidecar, start, program, kind):
    ranks = start(f"faults.{program}", FRESH_INTERPRETER="1", RANKWATCH_TAP="python", **first_release)
    assert verdict(sidecar.incident(lambda found: found["culprits"])) == (kind, [1], [])
    assert not ranks.warnings(0)
    if kind == "absent":
        assert all("first-release" in relay.cmdline()[-1].split(":")[0] for relay in ranks.relays())


@pytest.mark.parametrize(("program", "kind"), FAULTS)
def test_todays_hooks_and_relay_report_to_its_sidecar(first_release, unstarted_sidecar, start, program, kind):
    sidecar = unstarted_sidecar.start(env=os.environ | first_release)
    ranks = start(f"faults.{program}")
    assert verdict(sidecar.incident(lambda found: found["culprits"])) == (kind, [1], [])
    assert is_of_the_first_release(sidecar) and not ranks.warnings(0)


@pytest.fixture(params=[0, 1], ids=["old_lead", "old_member"])
def mixed_cluster(request, first_release, cluster):
    for host in range(2):
        cluster.add(env=os.environ | (first_release if host == request.param else {}))
        assert is_of_the_first_release(cluster[host]) == (host == request.param)
    return cluster


@pytest.mark.parametrize(("program", "kind"), FAULTS)
def test_the_two_sidecars_find_a_fault_as_peers(mixed_cluster, program, kind):
    mixed_cluster.start(f"faults.{program}", [0, 1, 1])
    for host in range(2):
        assert verdict(mixed_cluster[host].incident(lambda found: found["culprits"])) == (kind, [1], [])


def test_the_two_sidecars_agree_on_a_healthy_job(mixed_cluster):
    mixed_cluster.start("hooked.every_operation", [0, 0, 1]).succeed()
    for host in range(2):
        assert (
            mixed_cluster[host].ended_jobs()[0]["lead"] == "host0" and mixed_cluster[host].incidents() == []
        )
