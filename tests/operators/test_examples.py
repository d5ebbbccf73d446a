"""Each example, started as its first lines say, is watched on every rank and raises no incident."""

import os
import sys
from pathlib import Path

import pytest

from operators.tools import ROOT, output_of
from support.ranks import QUIET_TORCH

WATCHED = "rankwatch run -- "
TORCHRUN = "torchrun --standalone --nproc-per-node 2"


@pytest.mark.parametrize(
    ("name", "command", "operations"),
    [
        ("ddp", WATCHED + TORCHRUN, {"all_reduce"}),
        ("fsdp2", TORCHRUN, {"all_gather", "reduce_scatter"}),
        pytest.param("with_lightning", WATCHED + "python", {"all_reduce"}, marks=pytest.mark.slow),
        pytest.param(
            "with_accelerate",
            f"ACCELERATE_USE_CPU=1 {WATCHED}{TORCHRUN}",
            {"all_reduce"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_example_is_watched(unstarted_sidecar, folder, name, command, operations):
    sidecar = unstarted_sidecar.start(stall_after="60s")
    env = os.environ | QUIET_TORCH | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    output_of("env", *command.split(), ROOT / "examples" / f"{name}.py", env=env, cwd=folder)
    (job,) = sidecar.ended_jobs()
    assert job["name"] == name and [rank["operations"] >= 20 for rank in job["ranks"]] == [True, True]
    seen = {sample.labels["op"] for sample in sidecar.samples("collectives_total")}
    assert all(any(op.startswith(wanted) for op in seen) for wanted in operations), seen
    assert sidecar.incidents() == []
