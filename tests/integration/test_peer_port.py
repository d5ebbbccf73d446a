"""Who may report to a lead: the job's secret, TLS, malformed summaries, and sidecars of other releases."""

import concurrent.futures
import contextlib
import os
import socket
import ssl
import sys
import time

import grpc
import pytest

from rankwatch.daemon.cluster import wire
from rankwatch.daemon.settings import split_address
from rankwatch.proto.membership import run_of
from rankwatch.proto.release import RELEASE, UPGRADE_BOTH
from rankwatch.proto.v1.peer_pb2 import Introduction, SummarizeResponse, Summary
from support.certificates import make_certificate, tls_flags
from support.sidecar import verdict
from support.waiting import until
from support.webhook import WebhookServer


def refusal(address, *messages, tls=None):
    """Its reason and its words. None if the lead closes the connection without any."""
    with socket.create_connection(split_address(address), timeout=30) as plain:
        own = tls.wrap_socket(plain, server_hostname="127.0.0.1") if tls else plain
        own.sendall(wire.GREETING + b"".join(m if type(m) is bytes else wire.framed(m) for m in messages))
        with own, own.makefile("rb") as answers, contextlib.suppress(ConnectionResetError):
            is_greeted = answers.read(len(wire.GREETING)) == wire.GREETING
            while is_greeted and (length := answers.read(wire.LENGTH_BYTES)):
                orders = SummarizeResponse.FromString(answers.read(int.from_bytes(length, "big")))
                if orders.refusal:
                    return orders.refusal_reason, orders.refusal
    return None


def introduction(secret="mine", **fields):
    usual = {"run": run_of(secret), "member": "m", "job": "other", "world_size": 3, "stall_after_seconds": 2}
    return Introduction(secret=secret, **(usual | fields))


def test_a_peer_without_the_secret_cannot_touch_a_job(cluster):
    cluster.start("healthy.trains", [0, 1, 1])
    cluster.hears(0, 3)
    address, run = cluster[0].peer_address, cluster[0].jobs()[0]["run"]
    claim = Summary(placements=[{"rank": 1, "host": "intruder"}], done=True)
    for opening in ([introduction(run=run)], [introduction(run, run=run)], []):
        assert refusal(address, *opening, claim)[0] == "not_allowed"
    assert refusal(address, (2**20).to_bytes(wire.LENGTH_BYTES, "big"))[0] == "limit"
    assert (cluster[0].jobs()[0]["watched_ranks"], cluster[0].incidents()) == (3, [])


def test_nobody_invents_a_job_at_the_port_for_peers(cluster):
    died = {"rank": 1, "fields": b'{"departure":{"left_at":0.0}}'}
    claim = Summary(placements=[{"rank": 1, "host": "victim"}], details=[died], done=True)
    with WebhookServer() as webhook:
        sidecar = cluster.add(f"--webhook={webhook.url}")
        reason, words = refusal(sidecar.peer_address, introduction(), claim)
        assert reason == "not_allowed" and "only jobs with a rank on its host" in words
        assert (sidecar.jobs(), sidecar.incidents(), webhook.posts) == ([], [], [])


def test_a_certified_peers_malformed_summaries_are_refused(cluster, folder):
    cert, key = make_certificate(folder, "ours")
    address = cluster.add("--peer-tls=mutual", *tls_flags(cert, key, cert)).peer_address
    tls = ssl.create_default_context(cafile=cert)
    tls.load_cert_chain(cert, key)
    for summary, cause in [
        ({"placements": [{"rank": 9}]}, "names rank 9"),
        ({"details": [{"rank": 2}]}, "not on its host"),
        ({"placements": [{"rank": 2}], "details": [{"rank": 2, "fields": b"[]"}]}, "Rank is malformed"),
        ({"sent_at": float("nan")}, "time at which it was sent"),
        ({"channels": [{"kind": "collective", "member_runs": [0, 0, 2]}]}, "not distinct"),
        ({"moved_channels": [5], "moved_members": [1], "moved_sequences": [1]}, "undefined channel"),
        ({"round_digests": {"keys": [1]}}, "differ in length"),
    ]:
        reason, words = refusal(address, introduction(), Summary(**summary), tls=tls)
        assert reason == "malformed" and cause in words
    assert cluster[0].incidents() == []


@pytest.mark.parametrize(("mode", "heard"), [("on", 3), ("mutual", 2)])
def test_peers_use_tls_and_with_mutual_tls_a_strange_certificate_is_refused(cluster, folder, mode, heard):
    ours, strange = make_certificate(folder, "ours"), make_certificate(folder, "strange")
    for pair in (ours, ours, strange):
        cluster.add(f"--peer-tls={mode}", *tls_flags(*pair, ours[0]))
    cluster.start("faults.absent", [0, 1, 2])
    assert verdict(cluster[1].incident()) == ("absent", [1], [])
    assert cluster[2].incident()["kind"] == ("absent" if heard == 3 else "unreachable")
    assert cluster[0].samples("lead_watched_ranks")[0].value == heard
    assert refusal(cluster[0].peer_address, introduction()) is None


def blind_spot(sidecar, words):
    def spots():
        return [spot for job in sidecar.jobs() for spot in job["blind_spots"] if words in spot]

    return until(spots, lambda: f"{words}: {sidecar.jobs()}\n{sidecar.log}")[0]


def test_a_host_does_not_report_to_a_lead_whose_certificate_has_another_name(cluster, folder):
    cert, key = make_certificate(folder, "all", "DNS:rankwatch")
    for name in ("rankwatch", "other"):
        cluster.add("--peer-tls=on", f"--peer-tls-name={name}", *tls_flags(cert, key, cert))
    cluster.start("healthy.trains", [0, 1])
    blind_spot(cluster[1], "certificate verify failed")
    cluster.hears(0, 1)


# Only towards its peers, since a sidecar refuses trainers of another release too.
LATER_RELEASE = """
from rankwatch.daemon.cluster import wire
from rankwatch.daemon.cluster.member import connection
from rankwatch.daemon.serve import peer_service
wire.GREETING = b"rankwatch 9.9.9".ljust(64)
connection.RELEASE = peer_service.RELEASE = "9.9.9"
"""


@pytest.mark.parametrize("later", [0, 1], ids=["the lead is later", "the host is later"])
def test_sidecars_of_different_releases_refuse_each_other_and_judge_their_own_ranks(cluster, folder, later):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(LATER_RELEASE)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path])}
    for each in range(2):
        cluster.add(**({"env": env} if each == later else {}))
    cluster.start("faults.absent", [0, 1, 1])
    assert verdict(cluster[1].incident()) == ("absent", [1], [])
    assert "9.9.9" in blind_spot(cluster[1], UPGRADE_BOTH) and blind_spot(cluster[0], "not watched")
    assert cluster[0].incident()["culprits"] == []
    for sidecar in cluster.sidecars:
        (line,) = (line for line in sidecar.log.splitlines() if UPGRADE_BOTH in line)
        assert "9.9.9" in line and RELEASE in line


@pytest.fixture(params=["off", "mutual"])
def tls(request, folder):
    """A sidecar's flags, and what a peer of release 0.2, which speaks gRPC, would make of them."""
    if request.param == "off":
        return (), None, None
    cert, key = make_certificate(folder, "all")
    chain, secret = cert.read_bytes(), key.read_bytes()
    return (
        ("--peer-tls=mutual", *tls_flags(cert, key, cert)),
        grpc.ssl_channel_credentials(chain, secret, chain),
        grpc.ssl_server_credentials([(secret, chain)], chain, require_client_auth=True),
    )


def test_a_host_that_speaks_grpc_is_told_to_upgrade(cluster, tls):
    flags, credentials, _ = tls
    lead = cluster.add(*flags)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    for _ in range(2):
        with (
            grpc.secure_channel(lead.peer_address, credentials, options)
            if credentials
            else grpc.insecure_channel(lead.peer_address, options) as channel,
            pytest.raises(grpc.RpcError) as error,
        ):
            list(channel.stream_stream("/rankwatch.proto.v1.PeerService/Summarize")(iter([b""]), timeout=30))
        assert UPGRADE_BOTH in error.value.details()
    assert lead.log.count(UPGRADE_BOTH) == 1 and lead.jobs() == []


def test_a_healthy_job_whose_lead_speaks_grpc_has_a_blind_spot_and_no_incident(cluster, tls):
    flags, _, credentials = tls
    lead = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    address = "127.0.0.1:0"
    port = lead.add_secure_port(address, credentials) if credentials else lead.add_insecure_port(address)
    lead.start()
    try:
        hosts = [cluster.add(f"--lead=127.0.0.1:{port}", *flags) for _ in range(2)]
        cluster.start("healthy.trains", [0, 1])
        for host in hosts:
            assert "0.2 or older" in blind_spot(host, UPGRADE_BOTH)
        time.sleep(3)  # longer than a silent lead is waited for
    finally:
        lead.stop(None).wait()
    assert [(host.incidents(), host.log.count(UPGRADE_BOTH)) for host in hosts] == [([], 1)] * 2
