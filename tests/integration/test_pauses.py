"""Real ranks that work, or wait for requests, are waited for. Those that only look busy are not."""

import json

import pytest

from support.ranks import PTRACE_DENIED
from support.sidecar import rankwatch, verdict
from support.waiting import until


def long_pause(sidecar):
    """Past the threshold of a stall."""

    def found():
        return [job["pause"] for job in sidecar.jobs() if (job.get("pause") or {}).get("seconds", 0) > 4]

    return until(found, "a pause")[0]


@pytest.mark.parametrize("env", [{}, PTRACE_DENIED], ids=["py-spy", "ptrace denied"])
def test_a_rank_that_works_is_waited_for_and_named(sidecar, start, env):
    ranks = start("pauses.rank_0_works", size=2, **env)
    pause = long_pause(sidecar)
    assert (pause["errand"]["name"], pause["errand"]["ranks"], pause["work"]) == (
        "tokenise",
        [0],
        "computing",
    )
    ranks.allow("tokenised")
    ranks.succeed()
    sidecar.ended_jobs()
    report = json.loads(rankwatch("report", "--json", f"--socket={sidecar.socket}").stdout)
    assert [each["errand"]["name"] for each in report["pauses"]] == ["tokenise"]
    assert report["split"]["hangs"] == 0 and sidecar.incidents() == []


@pytest.mark.parametrize("env", [{}, PTRACE_DENIED], ids=["py-spy", "ptrace denied"])
@pytest.mark.parametrize("program", ["rank_1_spins", "rank_1_sleeps_beside_a_busy_thread"])
def test_a_rank_that_only_looks_busy_is_absent(sidecar, start, program, env):
    start(f"pauses.{program}", size=2, **env)
    incident = sidecar.incident()
    waited = incident["evidence"]["waited_seconds"]
    assert verdict(incident) == ("absent", [1], []) and waited < 30
    # Being looked at must not pass for work.
    until(lambda: sidecar.incident()["evidence"]["waited_seconds"] > waited + 1, "the wait to grow")
    culprit = sidecar.incident()["evidence"]["ranks"][0]
    assert program in [frame["function"] for frame in culprit["inspection"]["threads"][0]["frames"]]


def test_a_server_waits_for_requests_and_its_hang_is_found(sidecar, start):
    ranks = start("pauses.serves", size=2)
    assert long_pause(sidecar)["work"] == "requests" and sidecar.incidents() == []
    ranks.allow("request")
    assert verdict(sidecar.incident()) == ("absent", [1], [])


def test_a_trainer_that_imports_a_server_is_none(sidecar, start):
    start("pauses.trainer_hangs_in_its_first_rollout", size=2)
    assert verdict(sidecar.incident()) == ("absent", [0], [])
