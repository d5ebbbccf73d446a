"""What the commands do with the token, and what holds when a sidecar is replaced."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from rankwatch.proto.release import RELEASE
from support.sidecar import RANKWATCH, describe, rankwatch
from support.waiting import until
from support.webhook import WebhookServer

UPGRADE = f"the command has rankwatch {RELEASE} and the sidecar has 0.0.1: upgrade both to the same release"
# Runs the rest of its command line, less `python -m rankwatch.cli`, as another release.
AS_ANOTHER_RELEASE = [
    sys.executable,
    "-c",
    "import sys, rankwatch.cli, rankwatch.proto.release as release\n"
    "release.RELEASE = '0.0.1'; del sys.argv[1:4]; rankwatch.cli.main()",
]


def sidecar_rows(done):
    checks = json.loads(done.stdout)["checks"]
    return [(each["state"], each["text"]) for each in checks if each["subject"] == "sidecar"]


def test_doctor_offers_the_token(sidecar):
    path = sidecar.state_dir / "http-token"
    ((state, text),) = sidecar_rows(rankwatch("doctor", "--json", env={"RANKWATCH_TOKEN": "wrong"}))
    assert state == "problem" and str(path) in text
    ((state, _),) = sidecar_rows(rankwatch("doctor", "--json", env={"RANKWATCH_TOKEN": path.read_text()}))
    assert state == "ok"


def test_the_token_counts_only_under_its_own_schemes(sidecar):
    token = (sidecar.state_dir / "http-token").read_text().strip()

    def status(path, authorization):
        request = urllib.request.Request(
            f"http://{sidecar.http}{path}", headers={"Authorization": authorization}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return reply.status
        except urllib.error.HTTPError as error:
            return error.code

    assert [status("/login", f"{scheme} {token}") for scheme in ("bearer", "Negotiate", "Basic")] == [
        200,
        401,
        401,
    ]
    assert status("/", "Negotiate meant-for-a-proxy") == 200


def test_an_undelivered_notice_outlives_an_upgrade_or_a_reboot(unstarted_sidecar, start):
    with WebhookServer(None) as server:
        sidecar = unstarted_sidecar.start(f"--webhook={server.url}")
        start("faults.late")
        until(lambda: server.posts, "a post that gets no answer")
        sidecar.stop(signal.SIGKILL)
        # Carryovers are kept under a stamp of the code and the boot.
        for stamped in sidecar.state_dir.glob("running/*"):
            stamped.rename(stamped.with_name("of-another-boot"))
        sidecar.start(f"--webhook={server.url}")
        until(lambda: server.posts[1:], "the second try", 15)
    assert server.posts[0]["notice"] == server.posts[1]["notice"]


@pytest.fixture
def other_release(unstarted_sidecar):
    return lambda *flags: unstarted_sidecar.start(*flags, inside=AS_ANOTHER_RELEASE)


def test_commands_say_in_one_line_that_the_sidecar_is_of_another_release(other_release):
    sidecar = other_release()
    for command in ("status", "top", "stacks", "incidents", "explain", "report", "hosts"):
        done = rankwatch(command)
        assert (done.returncode, done.stdout, done.stderr) == (1, "", f"rankwatch: {UPGRADE}\n")
    assert sidecar_rows(rankwatch("doctor", "--json")) == [("problem", UPGRADE)]
    done = rankwatch("run", "--", "sh", "-c", "echo trained; exit 7")
    assert (done.returncode, done.stdout, done.stderr.count(UPGRADE)) == (7, "trained\n", 1)
    assert sidecar.process.poll() is None


def test_run_lets_a_shared_sidecar_of_another_release_exit_and_starts_its_own(other_release, folder):
    sidecar, log = other_release("--exit-when-idle=10s"), folder / "run.log"
    command = [*RANKWATCH, "run", "--", "cat"]
    with log.open("w") as file, subprocess.Popen(command, stdin=subprocess.PIPE, stderr=file) as run:
        until(lambda: UPGRADE in log.read_text(), "the warning")
        until(lambda: sidecar.process.poll() is not None, "the other sidecar to exit")
        new = until(lambda: describe(sidecar.socket), "a new sidecar")
    os.kill(new.pid, signal.SIGTERM)
    assert new.version == RELEASE and run.returncode == 0 and log.read_text().count(UPGRADE) == 1
