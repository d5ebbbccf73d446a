"""Under real frameworks, the headline has the user's own line."""

import os
import subprocess
import sys

import pytest

from support.ports import reserve_port
from support.ranks import PROGRAMS, QUIET_TORCH
from support.sidecar import verdict
from support.waiting import until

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
