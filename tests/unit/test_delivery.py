"""Webhooks and commands that work, fail and hang."""

import json

import psutil
import pytest

from rankwatch.history.notify import command, delivery, webhook
from rankwatch.history.notify.notice import Notice
from rankwatch.history.notify.receivers import receivers
from rankwatch.proto.v1.query_pb2 import Incident
from support.ports import reserve_port
from support.waiting import until
from support.webhook import SECRET, WebhookServer


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(delivery, "_RETRY_SECONDS_WHEN_CLOSING", 0)


def notice(name="1", **fields):
    return Notice("opened", Incident(id=name, kind="exited", **fields), 1)


def deliver(url="", shell="", **fields):
    warnings = []
    deliveries = delivery.Deliveries(receivers(url, shell), warnings.append)
    deliveries.submit(notice(**fields))
    deliveries.close(60)
    assert SECRET not in str(warnings) and "127.0.0.1" not in str(warnings)
    return warnings


@pytest.mark.parametrize(
    ("statuses", "tries", "is_lost"),
    [([], 1, False), ([503, 429], 3, False), ([500] * 9, 4, True), ([404], 1, True), ([307], 1, True)],
)
def test_a_post_is_tried_again_only_while_that_may_help(statuses, tries, is_lost):
    with WebhookServer(*statuses) as server:
        warnings = deliver(server.url)
    assert len(server.posts) == tries and ("1 notice did not reach the webhook" in warnings) == is_lost


def test_a_silent_or_missing_server_is_named_without_its_url(monkeypatch):
    assert deliver(f"http://127.0.0.1:{reserve_port()}/{SECRET}")[0].endswith(": Connection refused")
    monkeypatch.setattr(webhook, "DEADLINE_SECONDS", 0.3)
    with WebhookServer(None) as server:
        assert "did not answer within 0.3 s" in deliver(server.url)[0]


def test_a_full_queue_keeps_critical_notices_and_holds_up_no_other_receiver(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_QUEUED", 2)
    warnings, gate, got = [], tmp_path / "gate", tmp_path / "got"
    with WebhookServer() as server:
        held = f"cat >> {got}; until [ -e {gate} ]; do sleep 0.02; done"
        deliveries = delivery.Deliveries(receivers(server.url, held), warnings.append)
        for n, severity in enumerate(["warning", "critical", "warning", "warning", "warning"]):
            deliveries.submit(notice(str(n), severity=severity))
            until(lambda n=n: len(server.posts) > n and got.exists(), "the post")
        gate.touch()
        deliveries.close(60)
    assert [json.loads(line)["incident"]["id"] for line in got.read_text().splitlines()] == ["0", "1", "4"]
    assert warnings == ["2 notices did not reach the --on-incident command"]


def test_a_command_gets_the_json_as_input_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWATCH_WEBHOOK", SECRET)
    summary = f"'; $(touch {tmp_path}/ran)"
    assert deliver(shell=f"cat > {tmp_path}/got; env > {tmp_path}/env", summary=summary) == []
    assert json.loads((tmp_path / "got").read_text())["incident"]["summary"] == summary
    assert not (tmp_path / "ran").exists() and SECRET not in (tmp_path / "env").read_text()


@pytest.mark.parametrize(("code", "tries"), [(3, 4), (127, 1)])
def test_a_failing_command_is_told_once(tmp_path, code, tries):
    warnings = deliver(shell=f"echo >> {tmp_path}/tries; exit {code}")
    assert len(warnings) == 2 and warnings[0].endswith(f"it exited with code {code}")
    assert (tmp_path / "tries").read_text() == "\n" * tries


@pytest.mark.parametrize(("own_deadline", "closing_deadline"), [(1, 60), (60, 0)])
def test_a_command_that_hangs_is_killed_with_its_children(
    tmp_path, monkeypatch, own_deadline, closing_deadline
):
    monkeypatch.setattr(command, "DEADLINE_SECONDS", own_deadline)
    warnings, file = [], tmp_path / "pid"
    deliveries = delivery.Deliveries(receivers("", f"sleep 100 & echo $! > {file}; wait"), warnings.append)
    deliveries.submit(notice())
    pid = int(until(lambda: file.exists() and file.read_text(), "the command"))
    deliveries.close(closing_deadline)

    def is_gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(is_gone, "its child to end", 20)
    assert "1 notice did not reach" in warnings[-1]
