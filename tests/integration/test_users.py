"""Real users and containers on one sidecar: each reads and writes only its own jobs."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from rankwatch.history.report_format import write_report
from rankwatch.proto.v1.query_pb2 import Incident, ListJobsRequest
from rankwatch.proto.v1.query_pb2_grpc import QueryServiceStub
from support.containers import CONTAINER, needs_containers
from support.ranks import PROGRAMS, QUIET_TORCH
from support.sidecar import describe
from support.users import ALICE, BOB, SERVICE, as_user, ask, container, needs_root, output_of
from support.waiting import until

pytestmark = needs_root

SECRET = "Signature=s3cret"
FETCH = """
import sys, urllib.request as r, urllib.error
for url in sys.argv[2:]:
    request = r.Request(url, headers={"Authorization": f"Bearer {sys.argv[1]}"} if sys.argv[1] else {})
    try: print(r.build_opener(r.ProxyHandler({})).open(request).read().decode())
    except urllib.error.HTTPError as error: print("status", error.code)
"""


@pytest.fixture
def shared(unstarted_sidecar, folder):
    """As the systemd unit runs it, but with a state folder that anybody can enter."""
    folder.chmod(0o777)
    unstarted_sidecar.state_dir.mkdir(0o755)
    os.chown(unstarted_sidecar.state_dir, SERVICE, SERVICE)
    return unstarted_sidecar.start(f"--report-dir={folder}/reports", inside=as_user(SERVICE))


@pytest.fixture
def start_as(start):
    return lambda uid, program, **env: start(
        program, size=2, FRESH_INTERPRETER="1", INSIDE=" ".join(as_user(uid)), **env
    )


def pages(inside, address, incident, token=""):
    paths = "/", "/api/v1/jobs", "/api/v1/incidents", "/incidents/latest", "/api/v1/report", "/report"
    paths += (
        f"/api/v1/incidents/{incident['id']}",
        f"/incidents/{incident['id']}",
        f"/report?job={incident['run']}",
    )
    return output_of(
        inside, sys.executable, "-c", FETCH, token, *(f"http://{address}{path}" for path in paths)
    )


def answers(inside, incident, **env):
    commands = ["incidents"], ["explain", incident["id"]], ["report", incident["run"]], ["status"], ["hosts"]
    return "".join(ask(inside, *command, "--json", **env) for command in commands)


def test_a_user_reads_and_writes_only_their_own_jobs(shared, start_as, folder):
    alice, bob = as_user(ALICE), as_user(BOB)
    start_as(ALICE, "private.raises_with_a_signed_url").wait()
    incident = shared.incident(lambda found: not found["open"])
    token = (shared.state_dir / "http-token").read_text().strip()
    assert incident["owner"]["uid"] == ALICE
    for reader in (alice, as_user(SERVICE), ()):
        assert SECRET in ask(reader, "explain") and "status 4" not in pages(reader, shared.http, incident)
    assert SECRET in ask(bob, "explain", RANKWATCH_TOKEN=token)
    assert SECRET in pages(bob, shared.http, incident, token)
    seen = pages(bob, shared.http, incident) + answers(bob, incident)
    assert not [each for each in (SECRET, "private.py", "OSError", '"train"') if each in seen]
    assert not [each for each in (SECRET, "private.py", "OSError") if each in shared.get("/metrics")]
    until(lambda: list(folder.glob("reports/jobs/*.json")), "the report's file")
    searched = shared.state_dir, folder / "reports"
    assert SECRET in output_of((), "grep", "-raho", SECRET, *searched)
    assert SECRET not in output_of(as_user(BOB, reads_all_files=False), "grep", "-raho", SECRET, *searched)

    healthy = start_as(BOB, "healthy.trains").reach("warm")
    until(lambda: len(shared.jobs()) == 2 and len(shared.jobs()[1]["ranks"]) == 2, "Bob's job")
    assert "no job is running" in ask(alice, "stacks", "train") and "healthy.py" in ask(bob, "stacks")
    assert {"train@20001", "train@20002"} <= set(ask((), "status").split())
    healthy.allow("end")
    shared.ended_jobs()
    for reader, name, state in (
        (alice, "train", "failed"),
        (bob, "train", "finished"),
        ((), "train@20001", "failed"),
    ):
        report = json.loads(ask(reader, "report", name, "--json"))
        assert ([each["state"] for each in report["attempts"]], report["job"]) == ([state], "train")
        assert (SECRET in json.dumps(report)) == (state == "failed")


def test_the_sidecar_that_run_starts_answers_its_user_alone_on_loopback(folder):
    folder.chmod(0o777)
    stays = f"{sys.executable} -m rankwatch.cli status --json > {folder}/status; read _ < {folder}/go"
    os.mkfifo(folder / "go", 0o666)
    job = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node=2 {PROGRAMS}/main.py"
    command = [
        sys.executable,
        "-m",
        "rankwatch.cli",
        "run",
        "sh",
        "-c",
        f"{job} private.raises_with_a_signed_url; {stays}",
    ]
    env = os.environ | QUIET_TORCH | {"JOB_FOLDER": str(folder), "TMPDIR": str(folder)}
    with psutil.Popen([*as_user(ALICE), *command], env=env, cwd="/"), open(folder / "go", "w"):
        sidecar = describe(folder / "sidecar.sock")
        (incident,) = until(lambda: json.loads(ask((), "incidents", "--json"))["incidents"], "the incident")
        assert SECRET in pages(as_user(ALICE), sidecar.http, incident)
        assert SECRET not in pages(as_user(BOB), sidecar.http, incident) + answers(as_user(BOB), incident)
    os.kill(sidecar.pid, signal.SIGTERM)


@needs_containers
@pytest.mark.parametrize("sidecar_is_contained", [False, True])
def test_a_pod_of_root_reads_only_its_own_job(unstarted_sidecar, folder, sidecar_is_contained):
    def run(pod, namespace, program):
        (home := folder / namespace).mkdir()
        (home / "allow-end").touch()
        job = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
        env = QUIET_TORCH | {"JOB_FOLDER": str(home), "POD_NAMESPACE": namespace}
        return ask(pod, "run", "--job=train", "--", *job, PROGRAMS / "main.py", program, **env)

    with contextlib.ExitStack() as stack:
        first, second, third = (stack.enter_context(container()) for _ in range(3))
        own = third if sidecar_is_contained else ()
        sidecar = unstarted_sidecar.start(inside=own)
        assert "rankwatch: incident" in run(first, "team-a", "private.raises_with_a_signed_url")
        incident = sidecar.incident()
        sidecar.stop(signal.SIGKILL)
        sidecar.start(inside=own)
        assert SECRET in ask(first, "explain") and SECRET in ask(own, "explain")
        assert "0 incidents" in run(second, "team-b", "healthy.trains")
        assert SECRET not in answers(second, incident, POD_NAMESPACE="team-a")
        for name, state in (("train@team-a/0", "failed"), ("train@team-b/0", "finished")):
            assert [each["state"] for each in json.loads(ask(own, "report", name, "--json"))["attempts"]] == [
                state
            ]
        sidecar.stop()


@needs_containers
@pytest.mark.parametrize("user", [0, ALICE])
def test_a_container_on_the_hosts_network_needs_the_token_on_loopback(shared, user):
    root = next(
        (
            each
            for each in map(Path, ("/sys/fs/cgroup/unified", "/sys/fs/cgroup"))
            if (each / "cgroup.controllers").exists()
        ),
        None,
    )
    if root is None or not os.access(root, os.W_OK):
        pytest.skip("needs cgroup v2")
    (group := root / f"rankwatch-test-{os.getpid()}").mkdir()
    in_group = "sh", "-c", f'echo 0 > {group}/cgroup.procs && exec "$@"', "sh", *as_user(user)
    asks = sys.executable, "-c", FETCH, "", f"http://{shared.http}/api/v1/jobs"
    try:
        assert output_of(in_group, *asks) == '{"jobs": []}\n'
        assert output_of((*CONTAINER, *in_group), *asks) == "status 401\n"
    finally:
        group.rmdir()


def test_grpc_answers_nobody_who_goes_round_the_socket(sidecar):
    with open("/proc/net/unix") as sockets:
        inodes = set()
        for fd in os.scandir(f"/proc/{sidecar.process.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):  # a connection that has just closed
                inodes.add(os.readlink(fd.path))
        (name,) = (
            row[7][1:]
            for row in map(str.split, sockets)
            if f"socket:[{row[6]}]" in inodes and row[3] == "00010000" and row[7].startswith("@")
        )
    with grpc.insecure_channel(f"unix-abstract:{name}") as channel, pytest.raises(grpc.RpcError) as error:
        QueryServiceStub(channel).ListJobs(ListJobsRequest(), timeout=30)
    assert error.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_one_users_files_alone_put_no_host_on_anothers_exclude_list(folder):
    def report(author, named_owner):
        incident = Incident(id=f"{author}-{named_owner}", job="train", kind="exited", points_at="hardware")
        incident.opened_at, incident.owner.uid, incident.owner.user = 2e9, named_owner, str(named_owner)
        incident.evidence.hardware.add(kind="xid", xid=79, host="node-7", points_at="hardware", text="Xid 79")
        os.chown(write_report(folder / "reports", incident), author, author)

    def excluded(inside, *flags):
        return ask(inside, "hosts", "--exclude-list", *flags, folder / "reports").strip()

    for named_owner in (ALICE, BOB, 0):
        report(ALICE, named_owner)
    assert [excluded(as_user(ALICE)), excluded(as_user(BOB)), excluded(())] == ["node-7", "", ""]
    assert excluded((), f"--owner={ALICE}") == "node-7"
    assert f"only {ALICE}'s jobs say so" in ask(as_user(BOB), "hosts", folder / "reports", COLUMNS="200")
    report(SERVICE, 20_003)
    assert excluded(as_user(BOB)) == "node-7"
