"""The job's secret, TLS, and the HTTP token."""

import base64
import functools
import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest

from rankwatch.proto.membership import lead_file, run_of
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.peer_pb2_grpc import PeerServiceStub
from support.certificates import make_certificate, tls_flags
from support.sidecar import rankwatch, verdict
from support.waiting import until
from support.webhook import WebhookServer
from support.wiretap import Wiretap


def refusal(address, *requests, credentials=None):
    options = [("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(address, credentials, options)
        if credentials
        else grpc.insecure_channel(address, options) as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        list(PeerServiceStub(channel).Summarize(peer.SummarizeRequest(**each) for each in requests))
    return error.value.code(), error.value.details()


def introduction(secret="mine", **fields):
    usual = {"run": run_of(secret), "member": "m", "job": "other", "world_size": 3, "stall_after_seconds": 2}
    return {"introduction": {"secret": secret, **usual, **fields}}


def test_a_peer_without_the_secret_cannot_touch_a_job(cluster):
    cluster.start("healthy.trains", [0, 1, 1])
    cluster.hears(0, 3)
    address, run = cluster[0].peer_address, cluster[0].jobs()[0]["run"]
    claim = {"summary": {"placements": [{"rank": 1, "host": "intruder"}], "done": True}}
    for opening in ([introduction(run=run)], [introduction(run, run=run)], []):
        assert refusal(address, *opening, claim)[0] == grpc.StatusCode.PERMISSION_DENIED
    assert (cluster[0].jobs()[0]["watched_ranks"], cluster[0].incidents()) == (3, [])


def test_nobody_invents_a_job_at_the_port_for_peers(cluster):
    died = {"rank": 1, "watched": True, "active_at": [0, 0], "overtaken_before": [0, 0], "departure": {}}
    claim = {"summary": {"placements": [{"rank": 1, "host": "victim"}], "details": [died], "done": True}}
    with WebhookServer() as webhook:
        sidecar = cluster.add(f"--webhook={webhook.url}")
        code, details = refusal(sidecar.peer_address, introduction(), claim)
        assert code == grpc.StatusCode.PERMISSION_DENIED and "only jobs with a rank on its host" in details
        assert (sidecar.jobs(), sidecar.incidents(), webhook.posts) == ([], [], [])


def test_a_job_whose_dedicated_lead_has_no_mutual_tls_says_so(cluster):
    lead = cluster.add()
    for _ in range(2):
        cluster.add(f"--lead={lead.peer_address}")
    cluster.start("healthy.trains", [1, 2])
    assert "--peer-tls mutual" in cluster[2].incident()["advice"] and lead.jobs() == []


def test_a_certified_peers_malformed_summaries_are_refused(cluster, certificate):
    cert, key = certificate("ours")
    address = cluster.add("--peer-tls=mutual", *tls_flags(cert, key, cert)).peer_address
    credentials = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    for summary, cause in [
        ({"placements": [{"rank": 9}]}, "names rank 9"),
        ({"details": [{"rank": 2}]}, "not on its host"),
        ({"sent_at": float("nan")}, "time at which it was sent"),
        ({"channels": [{"kind": "collective", "member_runs": [0, 0, 2]}]}, "not distinct"),
        ({"moved_channels": [5], "moved_members": [1], "moved_sequences": [1]}, "undefined channel"),
    ]:
        code, details = refusal(address, introduction(), {"summary": summary}, credentials=credentials)
        assert code == grpc.StatusCode.INVALID_ARGUMENT and cause in details
    assert cluster[0].incidents() == []


def test_the_secret_shows_nowhere(cluster, folder):
    """Rank 2 reports to a stand-in for a sidecar, from which the test learns the secret."""
    for _ in range(3):
        cluster.add()
    cluster[2].stop()
    assert lead_file(cluster[2].socket).exists()
    tap = Wiretap(cluster[2].socket)
    try:
        ranks = cluster.start("faults.absent", [0, 1, 2])
        secret = until(
            lambda: [b.membership.secret for b in tap.batches[2] if b.membership.secret], "the secret"
        )[0]
        cluster[1].incident()
    finally:
        tap.server.stop(None).wait()
    assert cluster[0].jobs()[0]["run"] == run_of(secret)
    for sidecar in cluster.sidecars[:2]:
        pages = map(sidecar.get, ("/", "/metrics", "/api/v1/jobs", "/api/v1/incidents"))
        stored = (sidecar.state_dir / "incidents.sqlite").read_text("latin-1")
        status = rankwatch("status", "--json", "--socket", sidecar.socket).stdout
        assert secret not in "".join([*pages, sidecar.log, stored, status, ranks.logs()])


@pytest.fixture
def certificate(folder):
    return functools.partial(make_certificate, folder)


@pytest.mark.parametrize(("mode", "heard"), [("on", 3), ("mutual", 2)])
def test_peers_use_tls_and_with_mutual_tls_a_strange_certificate_is_refused(
    cluster, certificate, mode, heard
):
    ours, strange = certificate("ours"), certificate("strange")
    for pair in (ours, ours, strange):
        cluster.add(f"--peer-tls={mode}", *tls_flags(*pair, ours[0]))
    cluster.start("faults.absent", [0, 1, 2])
    assert verdict(cluster[1].incident()) == ("absent", [1], [])
    assert cluster[2].incident()["kind"] == ("absent" if heard == 3 else "unreachable")
    assert cluster[0].samples("lead_watched_ranks")[0].value == heard
    assert refusal(cluster[0].peer_address, introduction())[0] == grpc.StatusCode.UNAVAILABLE


def fetch(url, context=None, **headers):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_http_with_mutual_tls(unstarted_sidecar, certificate):
    cert, key = certificate("ours")
    url = (
        f"https://{unstarted_sidecar.start('--http-tls=mutual', *tls_flags(cert, key, cert)).http}/-/healthy"
    )
    context = ssl.create_default_context(cafile=cert)
    with pytest.raises(OSError):
        fetch(url, context)
    context.load_cert_chain(cert, key)
    assert fetch(url, context) == (200, b"ok\n")


def test_beyond_loopback_all_but_metrics_and_health_need_the_token(unstarted_sidecar):
    sidecar = unstarted_sidecar.start("--http=0.0.0.0:0")
    base = f"http://127.0.0.1:{sidecar.http.rpartition(':')[2]}"
    token = (sidecar.state_dir / "http-token").read_text().strip()
    assert [fetch(base + path)[0] for path in ("/metrics", "/-/healthy")] == [200, 200]
    for path in ("/", "/api/v1/incidents", "/api/v1/incidents/x", "/api/v1/jobs"):
        assert fetch(base + path)[0] == fetch(base + path, Authorization="Bearer wrong")[0] == 401
    assert json.loads(fetch(f"{base}/api/v1/incidents", Authorization=f"Bearer {token}")[1]) == {
        "incidents": []
    }
    assert fetch(base, Authorization=f"Basic {base64.b64encode(f'me:{token}'.encode()).decode()}")[0] == 200
    assert token not in sidecar.log


def test_a_browser_with_a_wrong_token_is_told_where_the_token_is(sidecar):
    base, path = f"http://{sidecar.http}", sidecar.state_dir / "http-token"
    status, page = fetch(base, Authorization=f"Basic {base64.b64encode(b'me:wrong').decode()}")
    assert (status, page[:15]) == (401, b"<!doctype html>") and str(path).encode() in page
    assert str(path) in json.loads(fetch(f"{base}/api/v1/jobs", Authorization="Bearer wrong")[1])["error"]
    assert str(path) in rankwatch("incidents", env={"RANKWATCH_TOKEN": "wrong"}).stderr
    assert fetch(f"{base}/login")[0] == 401
    assert (
        b"No job is running" in fetch(f"{base}/login", Authorization=f"Bearer {path.read_text().strip()}")[1]
    )


@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]"])
def test_on_loopback_a_foreign_host_header_is_refused(unstarted_sidecar, address):
    if ":" in address and not Path("/proc/net/if_inet6").exists():
        pytest.skip("needs IPv6")
    base = f"http://{unstarted_sidecar.start(f'--http={address}:0').http}"
    for path in ("/", "/api/v1/incidents"):
        assert {fetch(base + path, Host=own)[0] for own in ("localhost:8080", "127.0.0.1", "[::1]:1")} == {
            200
        }
        foreign = "evil.example", "localhost.evil.example", "127.0.0.1.evil.example:19400", "a:b:c"
        assert {fetch(base + path, Host=each)[0] for each in foreign} == {403}
    assert fetch(f"{base}/metrics", Host="node-a:19400")[0] == 200


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--peer-tls=on"], "needs --tls-cert and --tls-key"),
        (["--http-tls=on", "--tls-cert=/dev/null", "--tls-key=/dev/null"], "cannot use the certificate"),
        (["--http-token-file=/dev/null"], "shorter than 16"),
        (["--lead=unix:/x"], "is not HOST:PORT"),
    ],
)
def test_a_bad_setting_gets_one_line(folder, flags, said):
    done = rankwatch("daemon", *flags, timeout=60)
    assert done.returncode and done.stderr.splitlines()[-1].startswith("rankwatch: ") and said in done.stderr
