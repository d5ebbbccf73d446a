"""`rankwatch hosts`, and `incidents` by host and time."""

import itertools
import json
import time

import pytest
from click.testing import CliRunner

from rankwatch.cli.commands.main import rankwatch
from rankwatch.history.host_ranking import rank_hosts
from rankwatch.history.incidents.registry import IncidentRegistry
from rankwatch.history.report_format import write_job_report, write_report
from rankwatch.history.sink_writer import SinkWriters
from rankwatch.history.sinks.store import Store
from rankwatch.proto.v1.query_pb2 import Incident, JobReport
from support.sim import Sim

_numbers = itertools.count()


def fault(host="bad", rank=3, days_ago=0, slurm_job="", events=(), **fields):
    n, at = next(_numbers), time.time() - days_ago * 86_400
    usual = {"id": f"i{n}", "job": f"job{n}", "run": f"run{n}", "kind": "exited", "severity": "critical"}
    usual |= {"culprits": [rank], "opened_at": at, "closed_at": at, "points_at": "neither"}
    incident = Incident(**usual | fields)
    role = "culprit" if incident.culprits else "suspect"
    incident.evidence.ranks.add(role=role, placement={"rank": rank, "host": host, "slurm_job": slurm_job})
    incident.evidence.ranks.add(role="waiting", placement={"host": "victim"})
    for kind, where, points_at in events:
        incident.evidence.hardware.add(kind=kind, host=where, points_at=points_at, text=f"{kind} on {where}")
    return incident


def thrice(**fields):
    return [fault(**fields) for _ in range(3)]


def excluded(incidents, reports=()):
    return [each.host for each in rank_hosts(incidents, reports, 3, lambda _: True) if each.exclude]


INNOCENT = {
    "two jobs": [fault(), fault()],
    "suspects": thrice(culprits=[], suspects=[3]),
    "code": thrice(points_at="code"),
    "mismatches": thrice(kind="mismatch"),
    "rank 0": thrice(rank=0),
    "waits that ended": thrice(kind="absent", severity="warning", close_reason="job_moved_on"),
    "several hosts at once": thrice(hosts=["bad", "other"]),
    "one name": [fault(job="train", rank=n) for n in (1, 2, 3)],
    "one launch": thrice(launch="a"),
    "one Slurm job": thrice(slurm_job="7"),
    "submitted again": [fault(job=f"llama-{n}", slurm_job=n) for n in "123"],
    "it follows the rank": [fault(), fault(), fault(job="a"), fault("other", job="a")],
    "copies": [fault(id="same", mirrored=bool(n)) for n in range(3)],
    "a kernel's Xid": [fault(points_at="code", events=[("xid", "bad", "code")])],
    "an event beside it": [fault(events=[("port_errors", "bad", "neither")])],
    "a switch": [fault(points_at="hardware", events=[("port_down", host, "hardware") for host in "ab"])],
}


@pytest.mark.parametrize("case", INNOCENT)
def test_an_innocent_host_is_not_excluded(case):
    assert excluded(INNOCENT[case]) == []


def test_hardware_evidence_or_faults_in_several_jobs_exclude_a_host():
    assert excluded(thrice()) == excluded([fault(points_at="hardware")]) == ["bad"]
    events = [("xid", "gpu", "hardware"), ("nvlink_down", "neighbour", "hardware")]
    assert excluded([fault(culprits=[], points_at="hardware", events=events)]) == ["gpu"]


def test_simulated_deaths_in_three_jobs_exclude_only_their_host():
    incidents = []
    for name in "abc":
        sim = Sim(16, name=name).together()
        sim.start(set(range(16)) - {9})
        sim[9].die(-9)
        incidents += sim.advance(3).incidents
    assert excluded(incidents) == ["node-1"]


def report(incidents, seconds, mirrored=False):
    attempts = [{"run": each.run, "mirrored": mirrored} for each in incidents]
    losses = [{"host": "bad", "seconds": seconds}]
    return JobReport(id=incidents[0].run, job="j", until=time.time(), attempts=attempts, lost_to_hosts=losses)


def test_a_jobs_attempts_and_the_copies_of_its_report_count_once():
    incidents = thrice(lost_seconds=10)
    copies = [report(incidents[1:], 20, True), report(incidents, 35, True), report(incidents, 40)]
    (record,) = rank_hosts([*incidents, fault(lost_seconds=2)], copies, 3, lambda _: True)
    assert (record.incidents, record.jobs, record.lost_seconds, record.exclude) == (4, 2, 42, False)


def waited(**fields):
    return fault(**{"kind": "absent", "lost_seconds": 30, "close_reason": "job_moved_on"} | fields)


def columns(incidents, reports=()):
    found = rank_hosts(incidents, reports, 3, lambda _: True)
    return [(each.incidents, each.suspected, each.lost_seconds, each.exclude) for each in found]


def test_a_wait_that_ended_by_itself_is_in_no_column_unless_hardware_explains_it():
    assert columns([waited(), waited(), waited(), waited(kind="idle", culprits=[], suspects=[3])]) == []
    assert columns([waited(close_reason="", closed_because="the job moved on")]) == []
    assert columns([waited(close_reason="job_stopped")]) == columns([waited(kind="straggler")])
    assert columns([waited(kind="straggler")]) == [(1, 0, 30, False)]
    assert columns([waited(points_at="hardware", events=[("xid", "bad", "hardware")])]) == [(1, 0, 30, True)]


@pytest.mark.parametrize(
    ("how", "recovered", "state", "expected"),
    [
        ({}, 30, "failed", (0, 0, 20, False)),
        ({}, 0, "failed", (0, 0, 20, False)),  # of an earlier release
        ({"close_reason": "job_ended"}, 0, "finished", (0, 0, 5, False)),
        ({"close_reason": "job_ended"}, 0, "failed", (1, 0, 50, False)),
        ({"points_at": "hardware", "events": [("xid", "bad", "hardware")]}, 45, "finished", (1, 0, 35, True)),
    ],
)
def test_the_hangs_that_a_job_came_back_from_are_not_lost_to_a_host(how, recovered, state, expected):
    job = report([incident := waited(**how)], 50)
    job.attempts[0].state = state
    job.lost_to_hosts[0].hang_seconds, job.lost_to_hosts[0].recovered_seconds = 45, recovered
    assert columns([incident], [job]) == [expected]


def test_an_earlier_releases_report_file_alone_tells_of_its_pauses(folder):
    job = report([incident := waited()], 34)
    job.lost_to_hosts[0].hang_seconds, incident.hosts[:] = 30, ["bad"]
    job.incidents.append(incident)
    write_job_report(folder, job)
    (host,) = json.loads(command("hosts", "--json", folder).stdout)["hosts"]
    assert host["lost_seconds"] == 4


def command(*arguments):
    return CliRunner().invoke(rankwatch, list(map(str, arguments)))


def test_the_list_from_report_folders_is_safe_in_a_shell_line(folder):
    hardware = [fault(host, points_at="hardware") for host in ("gpu-7", "a;reboot", "-x")]
    for n, incident in enumerate([*thrice(), *hardware, fault("old", days_ago=8, points_at="hardware")]):
        write_report(folder / f"rankwatch-{n}", incident)
    write_job_report(folder / "rankwatch-0", report([fault()], 90))
    (folder / "config.json").write_text("{}")
    done = command("hosts", "--exclude-list", folder)
    assert (done.exit_code, done.stdout) == (0, "bad,gpu-7\n")
    assert "'a;reboot' is left out" in done.stderr and "config.json is not a rankwatch report" in done.stderr
    assert command("hosts", "--exclude-list", "--since=9d", folder).stdout == "bad,gpu-7,old\n"
    row = command("hosts", folder).stdout.splitlines()[1]
    assert row.split()[:6] == ["bad", "3", "3", "0", "90", "s"] and row.endswith("faults in 3 different jobs")
    missing = command("hosts", "--exclude-list", folder / "missing")
    assert (missing.exit_code, missing.stdout) == (1, "") and "there is no folder" in missing.stderr


def test_a_state_folder_of_an_earlier_release_is_read_by_host_and_time(folder):
    incidents = [fault(days_ago=2), fault("other"), fault()]
    store = Store(folder / "state")
    writers = SinkWriters([store], store.unsaved)
    for incident in incidents:
        IncidentRegistry([], writers).put(incident)
    writers.close()
    _, row = command("incidents", "--host=bad", "--since=1d").stdout.splitlines()
    assert row.startswith(f"{incidents[2].id} ") and row.endswith(" bad")
    assert command("incidents", "--host=victim").stdout == "No incidents.\n"
    for source in ([], [folder]):
        hosts = json.loads(command("hosts", "--json", *source).stdout)["hosts"]
        assert [(each["host"], each["incidents"]) for each in hosts] == [("bad", 2), ("other", 1)]
