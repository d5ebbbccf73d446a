"""A wait on the GPU for a slow peer goes to what made the peer slow."""

import os

import pytest
import torch

from support.gpus import REAL_GPUS
from support.waiting import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.measures_time,
    pytest.mark.one_tap,
    pytest.mark.skipif(not os.environ.get("SLOW_CHECKS"), reason="a slow check: scripts/slow-checks runs it"),
    pytest.mark.skipif(REAL_GPUS == 1, reason="needs a GPU for each rank"),
]


@pytest.mark.parametrize("bound_by", ["input", "compute"])
def test_a_slow_peer_is_not_taken_for_communication(sidecar, start, backend, bound_by):
    start(f"bound_on_gpu.by_{bound_by}", size=2)

    def measured():
        split = sidecar.jobs() and sidecar.report()["step_split"]
        return split and split["steps"] >= 60 and split

    split = until(measured, "60 steps", 90)
    print(split["summary"])
    assert split["communication_seconds"] < 0.2 * split["seconds"]
    if backend == "nccl2" and torch.__version__ < "2.16":  # where DDP is not timed
        assert "untimed" in split["caveats"] and split["bound_by"] != "compute"
    else:
        assert (split["bound_by"], split["caveats"]) == (bound_by, ["gpu"])
