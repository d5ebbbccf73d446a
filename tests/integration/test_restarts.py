"""A sidecar that is killed and started again shows what it would have shown anyway."""

import re
import signal
import time

import pytest

from rankwatch.daemon.evaluate.carrying import SAVE_SECONDS
from support.sidecar import verdict
from support.waiting import until

pytestmark = pytest.mark.measures_time


def restart(cluster, host):
    cluster[host].stop(signal.SIGKILL)
    cluster.restart(host)


def later(sidecar, seconds):
    """Waits for the job's account to get that much further."""
    now = time.time()
    sidecar.job(lambda job: job["steps"] and sidecar.report()["until"] > now + seconds)


def final_report(ranks, sidecar):
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    return sidecar.report()


@pytest.mark.parametrize(
    ("host_of", "killed"), [([0, 0], [0, 0]), ([0, 1], [0, 1])], ids=["one", "two_hosts"]
)
def test_a_straggler_stays_one_incident_with_its_share_and_its_whole_cost(cluster, host_of, killed):
    cluster.stall_after = "10s"
    ranks = cluster.start("recorded.steps", host_of, LATE="1")
    lead = cluster[0]
    first = lead.incident()
    for host in killed:
        restart(cluster, host)
        restarted_at = time.time()
        while (incident := lead.incident())["updated_at"] < restarted_at + 4:
            share = int(re.search(r"(\d+)% of the job", incident["summary"])[1])
            assert (incident["id"], incident["open"]) == (first["id"], True) and 26 <= share <= 38, incident
            assert incident["lost_seconds"] >= first["lost_seconds"] - 1 and time.time() < restarted_at + 30
            time.sleep(0.1)
    report, delay = final_report(ranks, lead), ranks.result(1)["waits"]
    assert verdict(lead.incident()) == ("straggler", [1], [])
    assert report["split"]["waits"] == pytest.approx(delay, rel=0.1)
    assert report["step_times"][-1]["step"] > report["steps"] - 40
    assert lead.incident()["lost_seconds"] == pytest.approx(delay, rel=0.15)
    assert cluster[host_of[1]].jobs()[0]["ranks"][-1]["caused_wait_seconds"] == pytest.approx(delay, rel=0.1)


@pytest.mark.parametrize("host_of", [[0, 0], [0, 1]], ids=["one", "two_hosts"])
def test_seven_kills_leave_hangs_their_one_cost_and_the_job_its_goodput(cluster, host_of):
    cluster.stall_after = "4s"
    ranks = cluster.start("recorded.steps", host_of)
    lead = cluster[0]
    lead.job(lambda job: job["steps"])
    later(lead, SAVE_SECONDS + 1)  # a kill loses what came since the last save, which must not be every step
    started_at = lead.report()["started_at"]

    def hangs(count):
        return until(
            lambda: (found := [i for i in lead.incidents() if i["kind"] == "absent"])[count - 1 :] and found,
            lambda: f"hang {count}: {[(verdict(i), i['summary']) for i in lead.incidents()]}\n{lead.log}",
        )

    restart(cluster, 0)
    ranks.allow("hang-0")
    restart(cluster, 0)  # before the wait is long enough for an incident
    hangs(1)
    progress = lead.job()["last_progress_at"]
    for _ in range(2):
        restart(cluster, 0)
        later(lead, 0.5)
        assert lead.job()["last_progress_at"] == pytest.approx(progress, abs=0.5)
    ranks.allow("go-0")
    until(lambda: not hangs(1)[0]["open"], "the hang to end")
    restart(cluster, 0)
    ranks.allow("hang-1")
    hangs(2)
    until(lambda: len(lead.stored_incidents()) >= 2, "the note that a thread makes of it")
    lead.stop(signal.SIGKILL)
    time.sleep(1.5)
    ranks.allow("go-1")  # it ends while no sidecar runs
    cluster.restart(0)
    later(lead, 2)
    restart(cluster, 0)
    later(lead, 1)

    report, own = final_report(ranks, lead), ranks.result(1)["hangs"]
    assert [each["lost_seconds"] for each in reversed(hangs(2))] == pytest.approx(own, abs=0.7)
    assert report["split"]["hangs"] == pytest.approx(sum(own), abs=1)
    assert report["lost_to_ranks"][0]["rank"] == 1 and len(report["attempts"]) == 1
    assert report["started_at"] == pytest.approx(started_at, abs=0.1)
    assert report["split"]["training"] == pytest.approx(report["steps"] * report["step_seconds"], abs=1.5), (
        report["step_times"]
    )


def test_events_that_an_earlier_sidecar_took_do_not_count_as_dropped(sidecar, start):
    start("recorded.steps", size=1, BURST="40000")
    before = sidecar.job(lambda job: job["steps"] > 20)
    sidecar.stop(signal.SIGKILL)
    after = sidecar.start().job(lambda job: job["ranks"][0]["operations"] > before["ranks"][0]["operations"])
    assert (after["ranks"][0]["dropped_events"], after["blind_spots"]) == (
        before["ranks"][0]["dropped_events"],
        before["blind_spots"],
    )


def test_an_idle_job_stays_one_incident_through_a_long_restart(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start("--idle-after=2s")
    start("recorded.all_sleep", size=2)
    before = sidecar.incident()
    sidecar.stop(signal.SIGKILL)
    time.sleep(3.5)
    after = sidecar.start("--idle-after=2s").incident(
        lambda found: found["updated_at"] > before["updated_at"] + 3
    )
    assert (after["kind"], after["open"]) == ("idle", True) and after["lost_seconds"] > before[
        "lost_seconds"
    ] + 3
