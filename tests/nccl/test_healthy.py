"""Healthy jobs raise nothing, and do not notice the hooks."""

import pytest

from support.gpus import REAL_GPUS, finish, needs_real_nccl, positions, with_and_without

essential = pytest.mark.essential


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("ddp", marks=essential),
        "fsdp_and_messages",
        "runs_ahead",
        pytest.param("destroys_with_work_queued", marks=essential),
        "pipelines",
        "saves_in_the_background",
        "makes_groups",
    ],
)
def test_a_healthy_job_has_no_incident_and_no_blind_spot(sidecar, start, backend, program):
    job = finish(sidecar, start(f"nccl_healthy.{program}"))
    assert job["blind_spots"] == [] and {group["backend"] for group in job["groups"]} - {"gloo"} == {backend}
    started = positions(sidecar, "started", backend)
    assert positions(sidecar, "finished", backend) == started and min(started.values()) >= 3
    assert sidecar.by_rank("last_finished_sequence", backend="gloo").get(0, 0) > 0 or "saves" not in program


@pytest.mark.model_nccl
@pytest.mark.one_tap
@pytest.mark.only("nccl")
def test_the_model_that_the_benchmarks_use_runs_a_job(sidecar, start, backend):
    assert finish(sidecar, start("nccl_healthy.fsdp_and_messages"))["blind_spots"] == []
    assert positions(sidecar, "finished", backend) == positions(sidecar, "started", backend)


@needs_real_nccl
@pytest.mark.only("nccl")
@pytest.mark.parametrize(
    "env", [{"NCCL_ALGO": "allreduce:tree"}, {"NCCL_SHM_DISABLE": "1", "NCCL_MAX_NCHANNELS": "2"}]
)
def test_a_watched_job_gets_the_right_values(sidecar, start, env):
    finish(sidecar, start("nccl_healthy.checks_its_values", **env))


def test_coalesced_calls_have_all_ended_once_the_group_is_destroyed(sidecar, start, backend):
    assert finish(sidecar, start("nccl_healthy.coalesces"))["blind_spots"] == []
    assert positions(sidecar, "finished", backend) == dict.fromkeys(range(3), 103)


@pytest.mark.skipif(0 < REAL_GPUS < 3, reason="needs a GPU for each rank")
def test_a_barrier_before_set_device_is_not_taken_for_a_shared_gpu(sidecar, start):
    finish(sidecar, start("nccl_healthy.barrier_before_set_device"))
    info = [sample.labels for sample in sidecar.samples("rank_info")]
    assert [each["device"] for each in info] == ["cuda:0", "cuda:1", "cuda:2"]
    assert len({each["UUID"] for each in info}) == 3 and all(each["gpu_name"] for each in info)


@essential
@pytest.mark.full_matrix
def test_peak_memory_does_not_grow_and_no_context_is_added(sidecar, start):
    watched, bare = with_and_without(sidecar, start, "nccl_healthy.measures_memory", 1)
    assert watched["peak"] <= bare["peak"] and watched["contexts"] == bare["contexts"]


@pytest.mark.full_matrix
def test_no_tensor_is_kept_alive(sidecar, start, backend):
    watched, bare = with_and_without(sidecar, start, "nccl_healthy.drops_its_tensors", 0)
    assert watched == bare and (backend == "nccl2" or all(watched))


def test_a_ring_is_freed_without_a_collection(sidecar, start):
    ranks = start("nccl_healthy.never_collects")
    finish(sidecar, ranks)
    assert ranks.result(0) == 1


def test_device_timing_holds_up_no_stream_and_takes_none_from_the_pool(sidecar, start):
    watched, bare = with_and_without(sidecar, start, "nccl_healthy.is_timed", 0, RANKWATCH_DEVICE_TIMING="1")
    assert watched == bare and watched["stream runs on"]
    assert any(s.labels["timing"] == "device" for s in sidecar.samples("collective_duration_seconds_count"))


@pytest.mark.only("nccl")
def test_symmetric_memory_is_a_stated_blind_spot(sidecar, start):
    job = finish(sidecar, start("nccl_healthy.uses_symmetric_memory"))
    assert job["blind_spots"] == ["rank 1: it uses symmetric memory, whose kernels are unobserved"]
