"""Metric names and labels are a promise. To accept an addition, run this with UPDATE_GOLDEN=1."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from rankwatch.daemon.serve.metrics.collector import MAX_ENDED_RANKS, SidecarCollector
from rankwatch.proto.membership import run_of
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.peer_pb2 import Introduction
from support.fleet import Fleet
from support.pace import finish, steps
from support.sim import TIMEOUT_TEXT, Host, Sim

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "data" / "metrics.txt"


def scrape(sim):
    registry = CollectorRegistry()
    registry.register(SidecarCollector(sim.host.sidecar, lambda: sim.host.now))
    return generate_latest(registry).decode()


@pytest.fixture
def stalled():
    sim = Sim(3, timeout=3)
    sim[0].batch.usage.cpu_seconds, sim[0].batch.usage.resident_bytes = 1.5, 2**20
    first = sim.start(device="cuda:0")
    sim.advance(0.2)
    for started in first:
        started.end()
    waiting = sim.start([0, 2])
    sim.advance(3)
    waiting[0].fail(TIMEOUT_TEXT)
    return scrape(sim.advance(1))


def test_a_stalled_job_gives_the_golden_metrics(stalled):
    steady = re.sub(r"(?m)^(rankwatch_sidecar_(?:cpu|resident|info)\w*).*$", r"\1 ...", stalled)
    steady = re.sub(r"(?m)(\d\.\d\d)\d+$", r"\1", steady)
    steady = re.sub(r"(?m) [\d.]+e-\d+$", " 0.0", steady)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(steady)
    assert steady == GOLDEN.read_text()


@pytest.mark.skipif(
    not shutil.which("promtool") and not os.environ.get("CI"), reason="promtool is not installed"
)
def test_promtool_finds_nothing_to_object_to(stalled):
    done = subprocess.run(["promtool", "check", "metrics"], input=stalled, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_every_metric_is_in_the_docs(stalled):
    documented = set(re.findall(r"^\| `(rankwatch_\w+)`", (ROOT / "docs" / "metrics.md").read_text(), re.M))
    assert set(re.findall(r"# TYPE (\w+)", stalled)) == documented


def test_sizes_call_sites_tags_and_groups_do_not_add_series_without_end():
    sim = Sim(2, groups={f"g{number}": [0, 1] for number in range(300)})
    counts = []
    for numbers in (range(100), range(100, 300)):
        for number in numbers:
            sim.together(group=f"g{number}").together(
                group="g0", elements=number, call_site=f"train.py:{number}"
            )
            sim[0].start("send", "g0", peer=1, tag=number).end()
        counts.append(len(scrape(sim.advance(0.1)).splitlines()))
    assert counts[0] == counts[1]


def test_of_many_ended_jobs_only_the_last_keep_the_series_of_their_ranks():
    running = Sim(2, name="running").together()
    jobs = [Sim(MAX_ENDED_RANKS // 2, host=running.host, name=f"j{n}", port=n) for n in range(3)]
    for job in reversed(jobs):
        for relay in job.together().relays.values():
            relay.finish()
        job.advance(1)
    text = scrape(running)

    def jobs_in(family):
        return set(re.findall(rf'(?m)^rankwatch_{family}{{.*training_job="(\w+)"', text))

    assert jobs_in("job_running") == {"running", "j0", "j1", "j2"}
    assert jobs_in("rank_info") == jobs_in("collectives_total") == {"running", "j0", "j1"}


def test_a_dedicated_lead_tells_apart_two_owners_jobs_of_one_name():
    sim = Sim(1, host=Host(peer_tls="mutual"), name="other")
    for uid, user in enumerate(["ml", "search"], 1):
        job = {"job": "train", "world_size": 2, "stall_after_seconds": 2, "member": user}
        told = Introduction(secret=user, run=run_of(user), owner={"uid": uid, "user": user}, **job)
        sim.host.sidecar.leadership.admit(told, sim.host.now)
    labels = re.findall(r'rankwatch_lead_watched_ranks{training_job="(.*?)"', scrape(sim))
    assert labels == ["train", "train@search"]


def values(sim, family):
    found = re.findall(rf"(?m)^rankwatch_{family}{{(.*?),?training_job=.*}} (.*)$", scrape(sim))
    return {labels: float(value) for labels, value in found}


def with_an_absent_rank():
    sim = Sim(3).together()
    waiting = sim.start([0, 2])
    assert sim.advance(4).verdict == ("absent", [1], [])
    return sim, waiting


def test_a_wait_that_may_end_or_has_ended_by_itself_is_no_fault():
    sim, waiting = with_an_absent_rank()
    assert values(sim, "open_incident_culprit") and not values(sim, "fault_culprit")
    for operation in [*waiting, sim[1].start()]:
        operation.end()
    assert sim.train(5).incident.close_reason == "job_moved_on"
    for relay in sim.relays.values():
        relay.signal()
        relay.die(-15)
    assert not values(sim.advance(5), "fault_culprit")


def test_a_wait_in_which_the_job_ended_is_a_fault():
    sim, _ = with_an_absent_rank()
    for relay in sim.relays.values():
        relay.signal()
        relay.die(-15)
    assert values(sim.advance(5), "fault_culprit") == {'host="node-0",kind="absent",rank="1"': 1}


def test_a_straggler_is_a_fault_also_once_it_has_recovered():
    sim, expected = steps(Sim(3), 50, late={1: 0.2}), {'host="node-0",kind="straggler",rank="1"': 1}
    assert values(sim, "fault_culprit") == expected
    assert not steps(sim, 120).incident.open and values(sim, "fault_culprit") == expected


def test_a_job_starts_until_it_trains():
    sim = Sim(2).advance(5)
    assert values(sim, "job_starting") == {"": 1}
    assert values(steps(sim, 10), "job_starting") == {"": 0}


@pytest.mark.parametrize(
    ("pause", "is_paused"),
    [({"work": "computing", "seconds": 500}, 1), ({"seconds": 50}, 1), ({"seconds": 70}, 0), (None, 0)],
)
def test_a_standstill_without_work_is_a_pause_only_as_long_as_a_known_wait(pause, is_paused):
    sim = Sim(2).train(2)
    attempt = sim.host.sidecar.registry.attempts.get(sim[0].run.incident_key)
    attempt.MergeFrom(Attempt(pause=pause, learnt_waits=[{"place": "a", "seconds": 20}]))
    assert values(sim, "job_paused") == {"": is_paused}


def test_a_running_job_gives_the_parts_of_its_step():
    sim = steps(Sim(2), 20, compute=0.1, transfer=0.3)
    parts = {'part="communication"': 0.3, 'part="rest"': 0.1}
    assert values(sim, "job_step_part_seconds") == pytest.approx(parts, abs=0.01)
    assert values(sim, "job_bound_by") == {'part="communication"': 1}
    assert list(values(sim, "job_exposed_communication_seconds")) == ['group="default_pg",op="all_reduce"']
    assert not values(finish(sim), "job_step_part_seconds")


def test_every_host_says_that_the_job_waits_for_a_rank_that_works():
    sim = steps(Fleet(2, hosts=2), 20)
    hosts = [SimpleNamespace(host=each) for each in sim.hosts]
    sim[1].be_at("train.py:30 in evaluate", "train.py:88 in main", works=True)
    waiting = sim[0].start()
    sim.advance(10)
    assert [values(each, "job_paused") for each in hosts] == [{"": 1}] * 2
    for operation in (waiting, sim[1].start()):
        operation.end()
    steps(sim, 50)
    assert [values(each, "job_paused") for each in hosts] == [{"": 0}] * 2
    assert list(values(hosts[0], "job_pause_seconds").values()) == [pytest.approx(10, abs=1)]
    assert sum(values(hosts[0], "job_step_part_seconds").values()) == pytest.approx(0.2, abs=0.01)


def test_an_idle_server_is_paused_and_has_no_incident():
    sim = Sim(2)
    for relay in sim.relays.values():
        relay.serves = True
    sim.train(2)[1].start("broadcast", root=0)
    sim[0].be_at("serve.py:12 in next_request", "serve.py:40 in main", works=False)
    sim.advance(20)
    assert (values(sim, "job_paused"), values(sim, "job_serving")) == ({"": 1}, {"": 1})
    assert not values(sim, "open_incidents")
