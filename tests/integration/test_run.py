"""`rankwatch run` and `rankwatch demo`, with real torchrun."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from rankwatch.client import Client
from support.containers import CONTAINER, needs_containers
from support.ports import reserve_port
from support.ranks import PROGRAMS, QUIET_TORCH
from support.run import Run
from support.sidecar import RANKWATCH, describe, rankwatch
from support.waiting import until

COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print("ready", flush=True)
sys.stdin.read()
sys.exit(len(got))
"""


def torchrun(program, ranks=3):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [
        "--",
        *launcher,
        "--master-addr=127.0.0.1",
        f"--master-port={reserve_port()}",
        PROGRAMS / "main.py",
        program,
    ]


@pytest.fixture
def run(folder):
    runs = []

    def start(*arguments):
        runs.append(Run(folder / f"run{len(runs)}", arguments))
        return runs[-1]

    yield start
    for each in runs:
        each.close()
    if sidecar := describe(folder / "sidecar.sock"):  # started by one of them
        os.kill(sidecar.pid, signal.SIGTERM)


@pytest.mark.parametrize(("script", "code"), [("echo out; echo err >&2; exit 7", 7), ("kill -KILL $$", 137)])
def test_output_and_the_exit_code_pass_through(run, script, code):
    done = rankwatch("run", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (code, "out\n" * (code == 7))
    assert done.stderr.startswith("err\n" * (code == 7)) and "no rank was watched" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["no-such-command"], 127, "cannot run no-such-command"),
        (["--abort-on", "boredom", "true"], 2, "'boredom' is not one of"),
        (["--abort-after", "1s", "true"], 2, "needs --abort-on"),
        (["--report-dir", "/dev/null/x", "true"], 2, "cannot use the report folder"),
    ],
)
def test_a_bad_command_line_gets_one_line(run, arguments, code, said):
    done = rankwatch("run", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1) and said in done.stderr


def test_the_command_runs_although_no_sidecar_can(run, folder):
    (folder / "sidecar.sock").write_text("in the way")
    done = rankwatch("run", "echo", "trained")
    assert (done.returncode, done.stdout) == (0, "trained\n") and "is not a socket" in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_exactly_once(run, send):
    job = run(sys.executable, "-c", COUNTS_SIGNALS)
    job.says("ready")
    until(lambda: len([p for p in job.family() if "-S" in p.cmdline()]) == 1, "signals to be passed on")
    send(job.process.pid, signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):  # long enough for a second signal to arrive
        job.process.wait(1)
    assert job.wait() == 1


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGRTMIN + 3, signal.SIGSEGV])
def test_a_signal_that_kills_the_command_gives_its_exit_code(run, number):
    job = run("sh", "-c", "ulimit -c 0; echo ready; exec sleep 600")
    job.says("ready")
    job.process.send_signal(number)
    assert job.wait() == 128 + number


@pytest.mark.parametrize(("command", "code"), [("true", 0), ("no-such-command", 127)])
def test_a_full_log_does_not_change_the_exit_code(run, command, code):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        assert subprocess.run([*RANKWATCH, "run", command], stderr=full, env=env).returncode == code


@needs_containers
def test_as_pid_1_it_reaps_orphans(run, sidecar):
    script = "(true &); until [ $(grep -l '^State:.Z' /proc/[0-9]*/status | wc -l) = 0 ]; do sleep 0.1; done"
    command = [*CONTAINER, *RANKWATCH, "run", "sh", "-c", f"(sleep 0.1 &); sleep 0.3; {script}; exit 5"]
    assert subprocess.run(command, capture_output=True, timeout=30).returncode == 5


@needs_containers
def test_with_a_full_state_folder_the_job_is_watched_and_told_why(run, folder):
    (folder / "state").mkdir()
    fill = 'mount -t tmpfs -o size=4k none "$0" && { cat /dev/zero > "$0/filler"; exec "$@"; }'
    command = [
        *CONTAINER,
        "sh",
        "-c",
        fill,
        folder / "state",
        *RANKWATCH,
        "run",
        *torchrun("faults.wrong_reduction"),
    ]
    env = os.environ | QUIET_TORCH | {"JOB_FOLDER": str(folder)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "rankwatch: mismatch, rank 1: " in done.stderr, done.stderr
    assert done.stderr.count("disk is full. The job is watched, and its incidents are kept in memory") == 1


def test_the_summary_begins_with_the_worst_and_every_report_is_final(run, folder):
    flags = "--stall-after=0.1s", f"--report-dir={folder}/reports"
    job = run(*flags, *torchrun("faults.mismatch_and_many_waits"))
    until(lambda: len(list((folder / "reports").glob("*.json"))) > 35, lambda: job.log, 200)
    (job.folder / "allow-end").touch()
    assert job.wait() == 0
    summary = job.log.rpartition("the command exited with code 0\n")[2]
    assert re.match(r"rankwatch: mismatch, rank 1: .*absent, rank 2 \(\d\d times", summary, re.DOTALL), (
        summary
    )
    reports = [json.loads(path.read_text())["incident"] for path in (folder / "reports").glob("*.json")]
    assert len(reports) > 34 and not any(each["open"] for each in reports)


def test_a_wait_that_keeps_ending_by_itself_is_told_once_in_two_runs(run):
    logs = []
    for _ in range(2):
        job = run("--stall-after=3s", *torchrun("faults.waits_again_and_again", ranks=2))
        assert job.wait() == 0
        logs.append(job.log)
    assert " 1 incident" in logs[0] and logs[0].count("opens no further incident") == 1, logs[0]
    assert " 0 incidents" in logs[1], logs[1]


def test_reports_are_final_although_the_sidecar_is_gone(run, sidecar, folder):
    job = run("--stall-after=1s", f"--report-dir={folder}/reports", *torchrun("faults.late"))
    job.says("Rank 1 has not come")
    sidecar.stop(signal.SIGKILL)
    job.process.terminate()
    job.wait()
    (report,) = (folder / "reports").glob("*.json")
    assert json.loads(report.read_text())["incident"]["close_reason"] == "job_ended"


def test_a_death_under_torchrun_is_told_in_the_jobs_log(run):
    job = run("--job", "llama-ft", *torchrun("faults.sigkill"))
    assert job.wait() == 1
    assert "exited  llama-ft" in job.log
    summary = job.log.splitlines()[-6:-3]
    assert "llama-ft: 3 of 3 ranks watched" in summary[0] and "1 incident" in summary[0]
    assert summary[1].startswith("rankwatch: exited, rank 1: Rank 1 ")
    assert "Rank 1 (culprit)" in rankwatch("explain", summary[2].split()[-1]).stdout


def test_a_verdict_comes_while_the_job_hangs_and_the_job_is_left_alone(run):
    job = run("--stall-after", "1s", "--abort-on", "mismatch,absent", *torchrun("faults.late"))
    job.says("Rank 1 has not come to the all_reduce")
    (job.folder / "allow-late").touch()
    job.says("is over: the job moved on")
    assert job.process.poll() is None


def test_abort_ends_every_rank_and_leaves_a_report(run, folder):
    flags = "--stall-after=1s", "--abort-on=absent", "--abort-after=1s", f"--report-dir={folder}/reports"
    job = run(*flags, *torchrun("faults.stopped"))
    job.says("Rank 1 has not come")
    ranks = [process for process in job.family() if "faults.stopped" in process.cmdline()]
    assert job.wait() == 86 and len(ranks) == 4
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE]
    (report,) = (folder / "reports").glob("*.json")
    nowhere = {"RANKWATCH_SOCKET": str(folder / "none"), "RANKWATCH_STATE_DIR": str(folder / "none")}
    assert "is stopped by a signal" in rankwatch("explain", report, env=nowhere).stdout
    assert json.loads(report.read_text())["incident"]["culprits"] == [1]


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_cancelling_blames_nobody(run, folder, send, number):
    job = run(*torchrun("healthy.trains"))
    until(lambda: len(list(job.folder.glob("warm.*"))) == 3, lambda: job.log, 120)
    send(job.process.pid, number)
    assert job.wait() != 0
    summary = job.log.splitlines()[-4]
    assert "3 of 3 ranks watched" in summary and "0 incidents" in summary, job.log


def test_runs_that_start_together_share_a_sidecar_that_outlives_each(run, folder):
    job = run(*torchrun("healthy.trains", ranks=2))
    brief = [run("true") for _ in range(3)]
    assert [each.wait() for each in brief] == [0, 0, 0] and not any("warning" in each.log for each in brief)
    socket = folder / "sidecar.sock"
    with Client(socket) as client:
        until(client.jobs, lambda: job.log, 120)
    assert (folder / "state" / "sidecar.log").read_text().count("INFO listening on") == 1

    first = describe(socket).pid
    os.kill(first, signal.SIGKILL)
    until(lambda: (sidecar := describe(socket)) and sidecar.pid != first, "a new sidecar")
    with Client(socket) as client:
        until(lambda: (jobs := client.jobs()) and len(jobs[0].ranks) == 2, "watching to resume")
    (job.folder / "allow-end").touch()
    assert job.wait() == 0 and "2 of 2 ranks watched" in job.log and "0 incidents" in job.log
    until(lambda: not socket.exists(), "the idle sidecar to exit")


@pytest.mark.parametrize("case", ["absent", "exited", "deadlock", "healthy"])
def test_the_demo_finds_its_fault(run, case):
    done = rankwatch("demo", case)
    assert done.returncode == 0, done.stderr
    assert ("0 incidents" if case == "healthy" else f"{case}, rank 2: ") in done.stderr
