"""Under real frameworks, the headline has the user's own line, and a healthy job is quiet."""

import json
import os
import subprocess
import sys

import pytest

from rankwatch.history.report_format import read_job_report
from support.ports import reserve_port
from support.ranks import PROGRAMS, QUIET_TORCH
from support.run import Run
from support.sidecar import verdict
from support.waiting import until
from support.webhook import WebhookServer

pytestmark = pytest.mark.slow

PROGRAM = PROGRAMS / "frameworks.py"


@pytest.mark.parametrize("fault", ["callback", "checkpoint", "metric"])
@pytest.mark.parametrize("framework", ["transformers", "lightning", "deepspeed"])
def test_what_rank_0_does_alone_is_found(unstarted_sidecar, folder, framework, fault):
    sidecar = unstarted_sidecar.start(stall_after="60s")
    env = os.environ | QUIET_TORCH | {"RANKWATCH": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    command += [f"--master-port={reserve_port()}", PROGRAM, framework, fault]
    with subprocess.Popen(command, env=env, cwd=folder) as job:
        try:
            until(lambda: sidecar.incidents() or job.poll() is not None, "an incident", 200)
            incident = sidecar.incident()
        finally:
            job.terminate()
    lines = PROGRAM.read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {framework} {fault}"))
    # DeepSpeed trains in a group of its own, so rank 0's call pairs with none of the others'.
    assert verdict(incident) == ("deadlock" if framework == "deepspeed" else "mismatch", [0], [])
    assert incident["advice"].partition("frameworks.py:")[2].startswith(f"{line} in "), incident["advice"]


@pytest.mark.alone
def test_a_fine_tune_with_long_pauses_on_rank_0_is_quiet_and_they_are_named(folder):
    program, reports = PROGRAMS / "fine_tune.py", folder / "reports"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={reserve_port()}", program]
    with WebhookServer() as webhook:
        env = {"RANKWATCH_WEBHOOK": webhook.url, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        job = Run(folder / "job", [f"--report-dir={reports}", "--", *command], **env)
        try:
            until(lambda: job.process.poll() is not None, lambda: f"the job to end:\n{job.log}", 280)
        finally:
            job.close()
    assert job.process.returncode == 0 and "0 incidents" in job.log and webhook.posts == [], job.log
    report, lines = read_job_report(*reports.glob("jobs/*.json")), program.read_text().splitlines()
    logged = [json.loads(line) for line in (job.folder / "parts").read_text().splitlines()]
    named = {each.errand.name: each for each in report.pauses}
    for name in ("prepare_data", "evaluate", "upload_checkpoint"):
        line = next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {name}"))
        times, pause = [seconds for each, seconds in logged if each == name], named[name]
        assert (pause.errand.line, list(pause.errand.ranks)) == (f"fine_tune.py:{line}", [0])
        assert (pause.times, pause.seconds) == (len(times), pytest.approx(sum(times), rel=0.1))
    assert report.split.hangs == 0 and report.step_seconds < 0.5
