"""The job's secret, TLS, and the HTTP token."""

import base64
import functools
import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from rankwatch.proto.membership import lead_file, run_of
from support.certificates import make_certificate, tls_flags
from support.sidecar import rankwatch
from support.waiting import until
from support.wiretap import Wiretap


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
