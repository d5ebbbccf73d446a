"""Two owners' jobs on one sidecar have no bearing on each other."""

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from rankwatch.common import credentials
from rankwatch.daemon.serve.metrics.collector import SidecarCollector
from rankwatch.history import attempts
from rankwatch.history.host_ranking import rank_hosts
from rankwatch.history.incidents import registry
from rankwatch.history.job_report import stories
from rankwatch.history.owners import Caller
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident
from support.pace import steps
from support.sim import Host, MemorySink, Sim

ALICE, BOB = Caller(uid=1, user="alice"), Caller(uid=2, user="bob")
POD = Caller(uid=1, namespace="team", is_contained=True, container="c")


@pytest.mark.parametrize(
    ("reader", "reads"),
    [
        (ALICE, [True, True, False]),
        (BOB, [False, False, False]),
        (POD, [False, True, False]),
        (Caller(uid=1, namespace="other"), [False, False, False]),
        (Caller(uid=1, namespace="team", is_contained=True), [False, False, False]),
        (Caller(uid=1, is_contained=True, launch="mine"), [True, False, False]),
        (Caller(uid=2, launch="mine"), [False, False, False]),
        (Caller(uid=0, is_contained=True, launch="old"), [False, False, False]),
    ],
)
def test_who_reads_a_users_job_a_pods_and_one_of_an_earlier_release(reader, reads):
    records = Incident(owner=ALICE.owner, launch="mine"), Incident(owner=POD.owner), Incident(launch="old")
    assert list(map(reader.may_read, records)) == reads


@pytest.mark.parametrize(("other", "label"), [(BOB, "train@bob"), (POD, "train@team/1")])
def test_another_owner_at_the_same_address_is_another_job_with_series_of_its_own(other, label):
    first = Sim(2, watched=[0], caller=ALICE)
    second = Sim(2, host=first.host, caller=other).advance(3)
    assert (list(first[0].run.feeds), second[0].run.name, first.host.incidents) == ([0], "train", [])
    metrics = CollectorRegistry()
    metrics.register(SidecarCollector(first.host.sidecar, lambda: first.host.now))
    for job, ranks in (("train", 1), (label, 2)):
        assert f'job_watched_ranks{{training_job="{job}"}} {ranks}.0' in generate_latest(metrics).decode()


def test_nobody_takes_over_anothers_run_after_a_restart():
    sim = steps(Sim(2, caller=ALICE), 10)
    stored = list(sim.host.sidecar.registry.attempts)
    thief = steps(Sim(2, host=Host(attempts=stored), caller=BOB, run=sim[0].run.id), 10)
    assert thief[0].run.id != sim[0].run.id and thief.host.sidecar.registry.attempts.select(ALICE) == stored


def test_a_group_with_a_rendezvous_of_its_own_shows_no_other_owners_ranks():
    trainer = Sim(1, caller=ALICE, name="trainer")
    server = Sim(1, host=trainer.host, caller=BOB, name="secret-server", port=1)
    for place, sim in enumerate((trainer, server)):
        sim[0].join("weights", place, 2)
    trainer[0].start(group="weights")
    assert "secret-server" not in str(trainer.advance(6).incident) and not server.incidents


def test_one_owners_flood_evicts_nothing_of_anothers():
    kept = registry.IncidentRegistry(
        [Incident(id="mine", severity="warning", owner=ALICE.owner)], MemorySink()
    )
    kept.attempts.put(Attempt(run="mine", state="failed", owner=ALICE.owner, operations=[{"host": "a"}]))
    for number in map(str, range(max(registry.MAX_INCIDENTS, attempts.MAX_ATTEMPTS) + 1)):
        kept.put(Incident(id=number, job=number, severity="critical", owner=BOB.owner))
        kept.attempts.put(Attempt(run=number, state="failed", owner=BOB.owner, operations=[{"host": "a"}]))
    assert [each.id for each in kept.incidents(ALICE)] == ["mine"] and kept.attempts.get("mine").operations


@pytest.mark.parametrize(("namespace", "container", "jobs"), [("", "a", 1), ("", "b", 2), ("team", "b", 1)])
def test_roots_containers_restart_each_other_only_within_a_namespace(namespace, container, jobs):
    owners = (
        Caller(uid=0, is_contained=True, container=each, namespace=namespace).owner
        for each in ("a", container)
    )
    assert len(stories(Attempt(job="train", state="failed", owner=each) for each in owners)) == jobs


def fault(caller, name, host="bad"):
    fields = {"kind": "exited", "severity": "critical", "culprits": [3], "hosts": [host]}
    return Incident(id=name, job=name, run=name, owner=caller.owner, **fields)


@pytest.mark.parametrize(
    ("incidents", "excluded"),
    [
        ([fault(BOB, name) for name in "abc"], []),
        ([fault(ALICE, name) for name in "abc"], ["bad"]),
        ([fault(BOB, "a"), fault(BOB, "b"), fault(POD, "a")], ["bad"]),
        ([*(fault(ALICE, name) for name in "abc"), fault(BOB, "a", "elsewhere")], ["bad"]),
    ],
)
def test_the_exclude_list_takes_ones_own_word_or_that_of_two_others(incidents, excluded):
    records = rank_hosts(incidents, [], 3, lambda owner: owner == ALICE.owner)
    assert [each.host for each in records if each.exclude] == excluded


@pytest.mark.parametrize(
    ("variable", "file", "resolver", "found"),
    [
        ("named", "mounted", "", "named"),
        ("", "mounted\n", "search searched.svc.cluster.local", "mounted"),
        ("", None, "nameserver 10.0.0.10\nsearch searched.svc.cluster.local svc.cluster.local\n", "searched"),
        ("", None, "search example.com\n", ""),
    ],
)
def test_a_pod_finds_its_namespace(monkeypatch, tmp_path, variable, file, resolver, found):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("POD_NAMESPACE", variable)
    for name, text in (("_NAMESPACE_FILE", file), ("_RESOLVER_FILE", resolver)):
        monkeypatch.setattr(credentials, name, str(tmp_path / name))
        if text is not None:
            (tmp_path / name).write_text(text)
    assert credentials.kubernetes_namespace() == found
