"""The hooks' CUDA events cost the job no memory and no overlap, and outlast CUDA's errors."""

import time

import pytest
import torch

from support.gpus import finish, positions, sole_incident, stays_quiet, with_and_without
from support.waiting import until

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


@pytest.mark.essential
@pytest.mark.full_matrix
def test_no_context_is_made_on_another_gpu(sidecar, start):
    watched, bare = with_and_without(sidecar, start, "device_events.lists_its_contexts", 1)
    assert watched == bare


@pytest.mark.essential
@pytest.mark.only("nccl")
def test_no_context_is_made_before_the_job_has_one(sidecar, start):
    assert with_and_without(sidecar, start, "device_events.keeps_away_from_the_gpu", 1) == ([], [])


@pytest.mark.essential
@pytest.mark.one_tap
@pytest.mark.only("nccl")
def test_setting_the_capture_mode_starts_a_context(start):
    """Which is why the observer selects its GPU first. One real GPU can show this much."""
    assert start("device_events.sets_the_capture_mode", size=1, RANKWATCH="0").succeed().result(0) == [
        [],
        [0],
    ]


@pytest.mark.essential
def test_compute_overlaps_a_collective_with_one_hardware_queue(sidecar, start):
    ranks = start("device_events.overlaps", size=2, RANKWATCH_DEVICE_TIMING="1", **ONE_QUEUE)
    (blind_spot,) = finish(sidecar, ranks)["blind_spots"]
    assert ranks.result(0) == {"asynchronous": [True] * 3, "side stream": [True] * 3}
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in blind_spot and "slow GPU" in blind_spot


@pytest.mark.only("nccl")
def test_a_gpu_that_never_arrives_is_still_the_culprit_with_one_hardware_queue(sidecar, start):
    start("graphs.never_reaches_a_replay", **ONE_QUEUE)
    sole_incident(sidecar, ("stuck", [1], []))


@pytest.mark.fake_gpu
@pytest.mark.only("nccl")
@pytest.mark.parametrize(
    "failing", ["cudaStreamIsCapturing main", "cudaEventRecord main", "cudaEventQuery rankwatch-gpu"]
)
def test_observation_goes_on_after_an_error_that_passes(sidecar, start, failing):
    ranks = start("device_events.meets_an_error_and_hangs", size=2, FAILING=failing).reach("failed")
    assert "has not reached" in sole_incident(sidecar, ("stuck", [1], []))["summary"]
    assert not [each for each in sidecar.jobs()[0]["blind_spots"] if "CUDA" in each]
    assert "rankwatch" not in ranks.logs()


@pytest.mark.fake_gpu
@pytest.mark.only("nccl")
def test_errors_that_last_are_a_stated_blind_spot_and_no_hang(sidecar, start, backend):
    ranks = start("device_events.meets_errors_for_good", size=2, FAILING="cudaEventQuery rankwatch-gpu")
    ranks.reach("stated")
    until(
        lambda: "ranks 0-1: CUDA has failed" in str([job["blind_spots"] for job in sidecar.jobs()]),
        sidecar.jobs,
    )
    until(lambda: positions(sidecar, "finished", backend) == {0: 9, 1: 9}, "the ends")
    ranks.allow("stated")
    finish(sidecar, ranks)


@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="a synchronous call runs on the caller's stream from 2.8"
)
def test_a_capture_outside_torchs_class_is_a_blind_spot_and_no_hang(sidecar, start, backend):
    ranks = start("device_events.captures_without_torch", size=2).reach("replay")
    began = time.monotonic()
    stays_quiet(sidecar, lambda: time.monotonic() - began)
    ranks.allow("replay")
    (blind_spot,) = finish(sidecar, ranks)["blind_spots"]
    assert "captures a CUDA graph without torch's classes" in blind_spot
    assert positions(sidecar, "finished", backend) == {0: 6, 1: 6}
