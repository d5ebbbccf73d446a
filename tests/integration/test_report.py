"""The report of a real job, against the job's own record of its time."""

import itertools
import json
import subprocess
import sys
import time
from collections import Counter

import pytest

from rankwatch import hooks
from support.ports import reserve_port
from support.ranks import PROGRAMS
from support.run import Run
from support.sidecar import SidecarProcess, rankwatch
from support.waiting import until


def own_record(folder, began):
    parts = [json.loads(line) for line in (folder / "parts").read_text().splitlines()]
    seconds = Counter(start_up=parts[0][1] - began)
    seconds["restarts"] = max(later[1] - earlier[2] for earlier, later in itertools.pairwise(parts))
    for name, start, end in parts:
        seconds[name] += end - start
    return seconds


@pytest.mark.alone  # on a busy machine each step has a real wait, which the job does not record
@pytest.mark.parametrize("hosts", [1, 2])
def test_the_parts_add_up_and_each_is_within_a_tenth(folder, hosts):
    sidecars = [SidecarProcess(folder / f"host{index}") for index in range(hosts)]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={hosts}",
        f"--nproc-per-node={2 // hosts}",
    ]
    torchrun += ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{reserve_port()}"]
    torchrun += ["--local-addr=127.0.0.1", PROGRAMS / "with_pauses.py"]
    env = {"JOB_FOLDER": str(folder), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    jobs = []
    try:
        for index, sidecar in enumerate(sidecars):
            sidecar.socket.parent.mkdir()
            sidecar.start(
                f"--host-name=host{index}", f"--peer-listen=127.0.0.1:{reserve_port()}", stall_after="3s"
            )
        flags = ["--job=paused", f"--report-dir={folder}/reports"]
        began = time.time()
        for sidecar in sidecars:
            arguments = [*flags, f"--socket={sidecar.socket}", "--", *torchrun]
            jobs.append(Run(sidecar.socket.parent / "job", arguments, **env))
        until(
            lambda: all(job.process.poll() is not None for job in jobs),
            lambda: "\n".join(["the job to end:", *(job.log for job in jobs)]),
            150,
        )
        wall_seconds = time.time() - began
    finally:
        for job in jobs:
            job.close()
        for sidecar in sidecars:
            sidecar.stop()
    logs = [job.log for job in jobs]
    assert [job.process.returncode for job in jobs] == [0] * hosts, logs
    (file,) = (folder / "reports" / "jobs").iterdir()
    sources = [
        [file],
        *(["paused", f"--socket={each.socket}", f"--state-dir={each.state_dir}"] for each in sidecars),
    ]
    for source in sources:
        report = json.loads(rankwatch("report", *source, "--json").stdout)
        split, known = report["split"], own_record(folder, report["started_at"])
        assert {name: split[name] for name in known} == pytest.approx(known, rel=0.1), logs[0]
        assert sum(split.values()) == pytest.approx(report["seconds"]) == pytest.approx(wall_seconds, rel=0.1)
        assert (report["steps"], report["state"], len(report["attempts"])) == (135, "finished", 2)
        assert sorted(each["kind"] for each in report["incidents"]) == ["absent", "exited"]
        lost = sum(each["seconds"] for each in report["lost_to_ranks"] if each["rank"] == 1)
        assert lost == pytest.approx(known["waits"] + known["hangs"], rel=0.1)
    for log in logs:
        headline, parts, blame = log.splitlines()[-3:]
        assert "135 steps of 1" in headline and "and 2 attempts, goodput" in headline and "hangs " in parts
        assert blame.startswith("rankwatch: lost to rank 1 (host") and blame.endswith(str(file))
    assert "Where the time went" in rankwatch("report", folder / "reports").stdout


def test_expected_does_nothing_while_the_hooks_are_off():
    program = (
        "import sys; from rankwatch.hooks import expected\n"
        "with expected('evaluation', up_to='nonsense'): print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
    assert hooks.expected("evaluation")(lambda: 7)() == 7


def test_with_no_record_report_says_so(folder):
    done = rankwatch("report", "nightly", f"--socket={folder}/none", f"--state-dir={folder}/state")
    assert done.returncode == 1 and "there is no record of a job 'nightly'" in done.stderr
