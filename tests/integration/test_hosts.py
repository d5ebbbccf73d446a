"""One job on several hosts, each with a sidecar of its own."""

import os
import signal
import sys
import time

import pytest

from support.certificates import make_certificate, tls_flags
from support.sidecar import verdict
from support.waiting import until


@pytest.mark.parametrize(
    ("program", "host_of", "expected"),
    [
        ("faults.spreads", [0, 1, 2, 2], ("absent", [1], [])),
        ("faults.silent_mismatch_in_a_long_run", [0, 1, 2], ("mismatch", [1], [])),
        ("faults.wrong_reduction", [0, 1, 1], ("mismatch", [1], [])),
        ("faults.sends_too_much", [0, 1, 2], ("mismatch", [1], [])),
        ("faults.wrong_splits", [0, 0, 1], ("mismatch", [], [1, 2])),
        ("faults.raises", [0, 1, 1], ("exited", [1], [])),
        ("faults.reorders_groups", [0, 1, 2], ("deadlock", [1], [])),
        ("checkpoints.writer_raises", [0, 1, 1], ("failed", [1], [])),
        pytest.param("timing.spreads", [0, 1, 1, 2], ("straggler", [1], []), marks=pytest.mark.measures_time),
    ],
)
def test_every_sidecar_shows_the_verdict_and_only_the_lead_exports_it(cluster, program, host_of, expected):
    ranks = cluster.start(program, host_of)
    seen = [sidecar.incident(lambda found: verdict(found) == expected) for sidecar in cluster.sidecars]
    assert len({incident["id"] for incident in seen}) == 1
    named = seen[-1]["evidence"]["ranks"][0]["placement"]
    assert (named["host"], named["pid"], named["device"]) == (f"host{host_of[1]}", ranks.pids[1], "cpu")
    exported = [
        sum(sample.value for sample in sidecar.samples("incidents_total")) for sidecar in cluster.sidecars
    ]
    assert exported == [1] + [0] * max(host_of) and cluster[1].samples("open_incidents") == []
    if "long_run" in program:
        assert (seen[0]["evidence"]["sequence"], ranks.statuses()) == (704, [None] * 3)
    if program == "faults.spreads":
        assert seen[-1]["evidence"]["ranks"][0]["inspection"]["threads"][0]["frames"][0]["function"] == "hang"
    if program == "timing.spreads":
        caused = cluster[1].by_rank("caused_wait_seconds_total")
        assert caused[1] > 4 * caused[2]


@pytest.mark.parametrize("program", ["ddp", "waits_late"])
def test_a_healthy_job_ends_on_every_host_with_no_incident(cluster, program):
    cluster.start(f"healthy.{program}", [0, 1, 1]).succeed()
    for sidecar in cluster.sidecars:
        (job,) = sidecar.ended_jobs()
        assert (job["lead"], sidecar.incidents()) == ("host0", [])


def test_a_sidecar_that_dies_while_its_ranks_train_accuses_no_rank(cluster):
    cluster.start("healthy.trains", [0, 1, 1])
    cluster.hears(0, 3)
    cluster[1].stop(signal.SIGKILL)
    incident = cluster[0].incident()
    assert (verdict(incident), incident["severity"]) == (("unreachable", [], []), "warning")
    assert (incident["evidence"]["sides"][0]["ranks"], incident["waiting"]) == ([1, 2], [])
    cluster.restart(1)
    assert cluster[0].incident(lambda found: not found["open"])["close_reason"] == "silence_ended"


def test_a_frozen_host_is_unreachable_and_its_ranks_are_not_absent(cluster):
    ranks = cluster.start("healthy.trains", [0, 0, 1])
    cluster.hears(0, 3)
    cluster[1].process.send_signal(signal.SIGSTOP)
    ranks.signal(signal.SIGSTOP, [2])
    incident = cluster[0].incident(lambda found: found["severity"] == "critical")
    assert (verdict(incident), incident["waiting"]) == (("unreachable", [], []), [0, 1])
    assert "absent" not in cluster[0].log


@pytest.mark.measures_time
def test_a_restarted_lead_has_the_whole_picture_within_five_seconds(cluster):
    ranks = cluster.start("faults.stalls_when_told", [0, 1, 2])
    cluster.hears(0, 3)
    cluster[0].stop(signal.SIGKILL)
    assert verdict(cluster[2].incident()) == ("unreachable", [], [])
    ranks.allow("stall")
    cluster.restart(0)
    restarted_at = time.monotonic()
    assert verdict(cluster[0].incident()) == ("absent", [1], [])
    assert time.monotonic() - restarted_at < 5
    until(
        lambda: (
            [(i["kind"], i["open"]) for i in cluster[2].incidents()]
            == [("absent", True), ("unreachable", False)]
        ),
        "news",
    )


def test_with_a_dedicated_lead_the_verdict_survives_the_loss_of_rank_0s_host(cluster, folder):
    cert, key = make_certificate(folder, "all", "DNS:rankwatch")
    mutual = "--peer-tls=mutual", "--peer-tls-name=rankwatch", *tls_flags(cert, key, cert)
    lead = cluster.add(*mutual)
    for _ in range(2):
        cluster.add(f"--lead={lead.peer_address}", *mutual)
    ranks = cluster.start("faults.absent", [1, 2, 2])
    before = lead.incident()
    assert (verdict(before), lead.by_rank("open_incident_culprit", host="host2")) == (
        ("absent", [1], []),
        {1: 1},
    )
    cluster[1].stop(signal.SIGKILL)
    ranks.signal(signal.SIGKILL, [0])
    until(lambda: lead.samples("lead_watched_ranks")[0].value == 2, "the loss to be noticed")
    assert (lead.incident()["id"], lead.incident()["culprits"], cluster[2].incident()["culprits"]) == (
        before["id"],
        [1],
        [1],
    )


def test_a_cancelled_job_blames_nobody_on_any_host(cluster):
    ranks = cluster.start("healthy.trains", [0, 0, 1, 1])
    cluster.hears(0, 4)
    ranks.signal(signal.SIGTERM)
    assert [sidecar.ended_jobs() and sidecar.incidents() for sidecar in cluster.sidecars] == [[], []]


BREAKS_THRICE = """
import {module} as module
original, failures = module.{owner}.{method}, [3]
def broken(*args):
    if failures[0]:
        failures[0] -= 1
        raise ZeroDivisionError
    return original(*args)
module.{owner}.{method} = broken
"""


@pytest.mark.parametrize(
    ("host", "module", "owner", "method"),
    [
        (1, "member.reporter", "Reporter", "summary"),
        (1, "member.reporter", "Reporter", "take_orders"),
        (0, "lead.led_job", "LedJob", "orders"),
    ],
)
def test_an_internal_error_between_hosts_is_logged_once_and_the_work_goes_on(
    cluster, folder, host, module, owner, method
):
    (folder / "site").mkdir()
    source = BREAKS_THRICE.format(module=f"rankwatch.daemon.cluster.{module}", owner=owner, method=method)
    (folder / "site" / "sitecustomize.py").write_text(source)
    broken = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path])}
    for each in range(2):
        cluster.add(env=broken if each == host else None)
    cluster.start("faults.late", [0, 1, 1])
    until(lambda: ("absent", [1], []) in map(verdict, cluster[1].incidents()), lambda: cluster[host].log)
    assert cluster[host].log.count("please report this") == 1 and "ZeroDivisionError" in cluster[host].log
    cluster[host].stop()
    cluster[host].log_file.unlink()  # whose traceback is expected
