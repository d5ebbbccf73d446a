"""`pytest -m gpu`: real NCCL on one GPU, and on two where there are two."""

import subprocess

import pytest
import torch

from support.sidecar import verdict
from support.waiting import until

GPUS = torch.cuda.device_count()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.both_taps,
    pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU and a CUDA build of torch"),
]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
sizes = pytest.mark.parametrize("size", [1, pytest.param(2, marks=two_gpus)])


@pytest.fixture
def on_gpus(start):
    return lambda program, **options: start(f"gpu.{program}", FRESH_INTERPRETER="1", **options)


def position(sidecar, name):
    return sidecar.by_rank(f"last_{name}_sequence").get(0)


def finish(ranks):
    ranks.reach("end").allow("end")
    return ranks.succeed()


@sizes
@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_collective_behind_a_long_kernel_does_not_end_early(unstarted_sidecar, on_gpus, size, backend):
    if backend == "nccl2" and not hasattr(torch.distributed, "ProcessGroupNCCL2"):
        pytest.skip("needs torch 2.14")
    sidecar = unstarted_sidecar.start(stall_after="10m")
    ranks = on_gpus("behind_a_long_kernel", size=size, BACKEND=backend).reach("enqueue")
    until(lambda: position(sidecar, "finished") == 3, "the first ends")
    ranks.allow("enqueue")
    until(lambda: sidecar.by_rank("oldest_pending_seconds")[0] > 2, "two seconds to pass")
    assert (position(sidecar, "started"), position(sidecar, "finished")) == (5, 3)
    until(lambda: position(sidecar, "finished") == 5, "the ends")
    finish(ranks)
    uuids = subprocess.check_output(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True
    ).split()
    assert {sample.labels["UUID"] for sample in sidecar.samples("rank_info")} <= set(uuids)


@sizes
def test_a_timeout_is_reported(sidecar, on_gpus, size):
    on_gpus("times_out", size=size).reach("warm")
    until(
        lambda: (
            sidecar.by_rank("failures_total", code="timeout")
            or "past its timeout" in str(sidecar.incidents())
        ),
        "the timeout",
    )
    assert sidecar.incident()["culprits"] == []


@sizes
def test_graph_capture_still_works(sidecar, on_gpus, size):
    assert finish(on_gpus("captures_a_graph", size=size)).result(0) == 2 * size
    assert "CUDA graphs" in sidecar.ended_jobs()[0]["blind_spots"][0] and position(sidecar, "started") == 4


@sizes
def test_peak_memory_does_not_grow_and_no_context_is_added(sidecar, on_gpus, size):
    bare = finish(on_gpus("measures_memory", size=size, RANKWATCH="0")).result(size - 1)
    watched = finish(on_gpus("measures_memory", size=size)).result(size - 1)
    assert watched["peak"] <= bare["peak"] and watched["contexts"] == bare["contexts"]


def test_two_ranks_on_one_gpu_are_a_mismatch(sidecar, on_gpus):
    on_gpus("pipeline", size=2, ONE_GPU="1")
    assert "on one GPU" in sidecar.incident(lambda found: found["kind"] == "mismatch")["summary"]


@two_gpus
def test_an_absent_rank_is_named(unstarted_sidecar, on_gpus):
    sidecar = unstarted_sidecar.start(stall_after="20s")
    on_gpus("one_rank_hangs", size=2).reach("warm")
    assert verdict(sidecar.incident()) == ("absent", [1], [])


@two_gpus
def test_batched_messages_among_collectives_are_healthy(unstarted_sidecar, on_gpus):
    sidecar = unstarted_sidecar.start(stall_after="20s")
    ranks = on_gpus("pipeline", size=2)
    until(lambda: position(sidecar, "finished") == 23, "the ends")
    finish(ranks)
    assert sidecar.incidents() == []


@sizes
def test_device_timing_times_operations_and_finds_a_slow_gpu(unstarted_sidecar, on_gpus, size):
    sidecar = unstarted_sidecar.start(stall_after="20s")
    on_gpus("one_slow_gpu", size=size, RANKWATCH_DEVICE_TIMING="2").reach("warm")
    until(
        lambda: [
            s for s in sidecar.samples("collective_duration_seconds_count") if s.labels["timing"] == "device"
        ],
        "times",
    )
    if size == 2:
        assert verdict(sidecar.incident()) == ("straggler", [1], [])
