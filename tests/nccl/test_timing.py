"""Device timing finds a slow GPU."""

import pytest
import torch

from support.gpus import REAL_GPUS
from support.sidecar import verdict
from support.waiting import until

pytestmark = [
    pytest.mark.measures_time,
    pytest.mark.skipif(0 < REAL_GPUS < 4, reason="needs a GPU for each rank"),
]


def charged(sidecar, ranks):
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    return sidecar.by_rank("caused_wait_seconds_total")


def timings(sidecar):
    counts = sidecar.samples("collective_duration_seconds_count")
    return {sample.labels["timing"]: sample.value for sample in counts if sample.labels["group"] == "1"}


def test_a_slow_gpu_is_found_and_charged_with_no_setting(sidecar, start):
    ranks = start("nccl_faults.one_slow_gpu", size=4, WITH_A_WORK="")
    assert verdict(sidecar.incident()) == ("straggler", [1], [])
    caused, delay = charged(sidecar, ranks), 0.03 * ranks.result(1)
    assert caused.pop(1) == pytest.approx(delay, rel=0.2) and max(caused.values()) < 0.2 * delay


@pytest.mark.only("nccl")
def test_device_timing_finds_a_slow_gpu_from_a_sample(sidecar, start):
    ranks = start("nccl_faults.one_slow_gpu", size=4, RANKWATCH_DEVICE_TIMING="2", WITH_A_WORK="1")
    assert verdict(sidecar.incident()) == ("straggler", [1], [])
    caused = charged(sidecar, ranks)
    assert caused.pop(1) == pytest.approx(0.03 * ranks.result(1), rel=0.3)
    assert max(caused.values()) < 0.3 * 0.03 * ranks.result(1)
    assert timings(sidecar)["device"] == pytest.approx(timings(sidecar)["coarse"] / 2, rel=0.3)
    # Group 3 is asynchronous, and the length of a wait says nothing of a link's speed.
    with_bandwidth = {sample.labels["group"] for sample in sidecar.samples("bus_bandwidth_bytes_per_second")}
    assert "3" not in with_bandwidth and ("1" in with_bandwidth or torch.__version__ < "2.8")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("ddp_with_a_slow_gpu", marks=pytest.mark.full_matrix),
        "slow_gpu_computes_before_it_waits",
        "slow_gpu_waits_after_backward",
    ],
)
def test_a_slow_gpu_is_found_where_the_job_waits(sidecar, start, backend, program):
    if (program, backend) == ("ddp_with_a_slow_gpu", "nccl2") and torch.__version__ < "2.16":
        pytest.skip(
            "this backend has the stream wait as soon as DDP takes a bucket's future, which is unseen"
        )
    ranks = start(f"device_events.{program}")
    assert verdict(sidecar.incident()) == ("straggler", [1], [])
    caused, delay = charged(sidecar, ranks), 0.03 * ranks.result(1)
    assert caused.pop(1) == pytest.approx(delay, rel=0.2) and max(caused.values()) < 0.2 * delay


@pytest.mark.only("nccl")
def test_without_it_the_watchdogs_times_are_marked_coarse_and_charge_nobody(sidecar, start):
    ranks = start("nccl_faults.one_slow_gpu", size=4, WITH_A_WORK="1", RANKWATCH_DEVICE_TIMING="0")
    until(lambda: timings(sidecar).get("coarse", 0) > 40, "some steps")
    assert list(timings(sidecar)) == ["coarse"]
    assert charged(sidecar, ranks)[1] < 0.2 * 0.03 * ranks.result(1)
