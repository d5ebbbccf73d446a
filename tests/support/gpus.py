"""What the NCCL tests run on: real GPUs where there are some, and else the fake one."""

import os

import pytest
import torch

from fakegpu import build
from support.sidecar import verdict
from support.waiting import until

REAL_GPUS = 0 if os.environ.get("FAKE_GPU") else torch.cuda.device_count()
REAL_NCCL = bool(REAL_GPUS) or build.CAN_RUN_REAL_NCCL
# On GPUs NCCL takes seconds to make a communicator, which must not pass for a stall.
STALL_SECONDS = 10 if REAL_GPUS else 2
# By the backend's own name, what to ask torch for. From 2.15 "nccl" gives NCCL2, and 2.16 has no other.
BACKENDS = (
    {"nccl": "nccl-legacy" if torch.__version__ >= "2.15" else "nccl"} if torch.__version__ < "2.16" else {}
)
if hasattr(torch.distributed, "ProcessGroupNCCL2"):
    BACKENDS["nccl2"] = "nccl2" if BACKENDS else "nccl"

needs_real_nccl = pytest.mark.skipif(not REAL_NCCL, reason="NVIDIA's NCCL needs a GPU or a CUDA 13 wheel")
needs_a_late_abort = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="2.6 aborts before an error can be seen"
)


def positions(sidecar, name, backend):
    return sidecar.by_rank(f"last_{name}_sequence", group="0", backend=backend)


def finish(sidecar, ranks):
    """Lets a healthy job end, and returns it."""
    ranks.reach("end").allow("end")
    ranks.succeed()
    jobs = sidecar.ended_jobs()
    assert sidecar.incidents() == [], sidecar.log
    assert "rankwatch" not in ranks.logs(), ranks.logs()
    return jobs[-1]


def stays_quiet(sidecar, since):
    """No incident opens although the threshold passes twice. `since` gives the seconds so far."""
    until(lambda: sidecar.incidents() or since() > 2 * STALL_SECONDS, "time to pass")
    assert sidecar.incidents() == []


def sole_incident(sidecar, expected):
    """It has never had another verdict."""
    incident = sidecar.incident(lambda found: verdict(found) == expected)
    assert len([line for line in sidecar.log.splitlines() if incident["id"] in line]) == 1, sidecar.log
    return incident


def with_and_without(sidecar, start, program, rank, **env):
    bare = start(program, size=2, RANKWATCH="0")
    bare.allow("end")
    if REAL_GPUS:  # which the two jobs would share
        bare.wait()
    watched = start(program, size=2, **env)
    finish(sidecar, watched)
    return watched.result(rank), bare.succeed().result(rank)
