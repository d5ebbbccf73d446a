"""`--webhook` and `--on-incident`, with real sidecars and jobs."""

import json
import os
import signal
import subprocess
import sys

import psutil

from support.ports import reserve_port
from support.ranks import PROGRAMS, QUIET_TORCH
from support.sidecar import RANKWATCH, describe, rankwatch
from support.waiting import until
from support.webhook import SECRET, WebhookServer


def test_sidecars_post_once_for_a_job_and_not_again_after_a_restart(cluster):
    with WebhookServer() as server:
        for _ in range(2):
            cluster.add(f"--webhook={server.url}")
        ranks = cluster.start("faults.late", [0, 1, 1])
        until(lambda: server.posts and cluster[1].incidents(), "a post and a copy")
        cluster[0].stop()
        cluster.restart(0)
        cluster.hears(0, 3)
        ranked = rankwatch("hosts", "--json", f"--socket={cluster[0].socket}")
        (ranks.folder / "allow-late").touch()
        first = server.posts[0]["incident"]["id"]
        until(
            lambda: any(p["notice"].startswith(f"{first}-closed") for p in server.posts),
            lambda: server.events,
        )
        shown = cluster[0].get("/") + cluster[0].get("/metrics") + str(describe(cluster[0].socket))
        cluster.close()
    assert [post["event"] for post in server.posts if post["incident"]["kind"] == "absent"] == [
        "opened",
        "closed",
    ]
    assert "rank 1 on host1\nRank 1 has not come" in server.posts[0]["text"]
    assert SECRET not in shown + cluster[0].log
    assert json.loads(ranked.stdout)["hosts"][0]["host"] == "host1"


def test_the_launchers_of_two_hosts_tell_of_a_crash_once(cluster, folder):
    port, runs = reserve_port(), []
    with WebhookServer() as server:
        env = os.environ | QUIET_TORCH | {"JOB_FOLDER": str(folder), "RANKWATCH_WEBHOOK": f"{server.url}\n"}
        for node in range(2):
            command = [*RANKWATCH, "run", f"--socket={cluster.add().socket}"]
            command += [f"--on-incident=cat >> {folder}/notices; exit 127", "--", sys.executable]
            command += ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
            command += [
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
                PROGRAMS / "main.py",
                "faults.sigkill",
            ]
            runs.append(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
        log = "".join(each.communicate(timeout=120)[1] for each in runs)
    assert [event for event in server.events if event != "sharpened"] == ["opened", "closed"], log
    assert server.posts[-1]["incident"]["culprits"] == [1] and [each.returncode for each in runs] == [1, 1]
    assert list(map(json.loads, (folder / "notices").read_text().splitlines())) == server.posts
    assert "it exited with code 127" in log and SECRET not in log


def test_the_url_reaches_neither_the_command_nor_the_sidecar_that_run_starts(folder):
    with WebhookServer() as server:
        done = rankwatch("run", f"--webhook={server.url}", "env", env={"RANKWATCH_WEBHOOK": server.url})
    sidecar = psutil.Process(describe(folder / "sidecar.sock").pid)
    seen = done.stdout + done.stderr + str(sidecar.cmdline()) + str(sidecar.environ())
    sidecar.terminate()
    assert "RANKWATCH_LAUNCH=" in done.stdout and SECRET not in seen


def test_a_bad_url_is_refused_without_being_shown(folder):
    done = rankwatch("daemon", f"--webhook=127.0.0.1/{SECRET}")
    assert done.returncode == 2 and "is not an http:// or https:// URL" in done.stderr
    assert SECRET not in done.stderr


def test_slack_gets_the_text_alone(unstarted_sidecar, start):
    """The test's server stands in as the proxy, so that the URL can be Slack's."""
    with WebhookServer() as proxy:
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env["http_proxy"] = proxy.url.partition("/services")[0]
        unstarted_sidecar.start("--webhook=http://hooks.slack.com/triggers/1", env=env)
        start("faults.absent")
        post = until(lambda: proxy.posts, "a post")[0]
    assert "Rank 1 has not come" in post.pop("text")
    assert post == {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def test_a_notice_that_a_killed_sidecar_had_not_delivered_comes_from_the_next(unstarted_sidecar, start):
    with WebhookServer(None) as server:
        sidecar = unstarted_sidecar.start(f"--webhook={server.url}")
        ranks = start("faults.late")
        until(lambda: server.posts, "a post that gets no answer")
        sidecar.stop(signal.SIGKILL)
        sidecar.start(f"--webhook={server.url}")
        until(lambda: server.posts[1:], "the second try")
        ranks.allow("late")
        until(lambda: "closed" in server.events, "the close")
    assert server.events == ["opened", "opened", "closed"]
    assert server.posts[0]["notice"] == server.posts[1]["notice"]
