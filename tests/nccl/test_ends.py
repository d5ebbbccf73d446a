"""An operation ends when the GPU has finished it, and nothing else counts as finished."""

import time

import pytest
import torch

from support.gpus import finish, positions, stays_quiet
from support.sidecar import verdict
from support.waiting import until

needs_null_works = pytest.mark.skipif(torch.__version__ < "2.8", reason="every call has a Work before 2.8")


@pytest.mark.essential
def test_an_operation_behind_a_long_kernel_does_not_end_early(unstarted_sidecar, start, backend):
    sidecar = unstarted_sidecar.start(stall_after="10m")
    ranks = start("nccl_healthy.behind_a_long_kernel", size=2).reach("enqueue")
    until(lambda: positions(sidecar, "finished", backend) == {0: 5, 1: 5}, "the first ends")
    ranks.allow("enqueue")
    until(lambda: positions(sidecar, "started", backend) == {0: 11, 1: 11}, "the starts")
    began = time.monotonic()
    until(lambda: max(positions(sidecar, "finished", backend).values()) > 5, "an end")
    assert time.monotonic() - began > 1.5
    until(lambda: min(positions(sidecar, "finished", backend).values()) >= 10, "the ends")
    assert finish(sidecar, ranks)["blind_spots"] == []


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("captures_messages", marks=pytest.mark.essential),
        "sends_functionally",
        "sends_before_install",
    ],
)
def test_the_numbers_of_uncounted_messages_end_no_collective(sidecar, start, backend, program):
    if program == "sends_functionally" and not hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        pytest.skip("needs batch_p2p_ops")
    start(f"nccl_faults.{program}", RANKWATCH=str(int(program != "sends_before_install")))
    kind, culprits, suspects = verdict(sidecar.incident())
    # Messages whose ends are unobserved could be what holds its GPU, so it may be only a suspect.
    assert (kind, culprits + suspects * (program == "sends_functionally")) == ("stuck", [1])
    started, finished = positions(sidecar, "started", backend), positions(sidecar, "finished", backend)
    assert len(started) == 3 and all(finished[rank] < started[rank] for rank in started)


@pytest.mark.only("nccl")
def test_a_lane_that_is_used_again_inherits_no_ends(sidecar, start):
    start("nccl_faults.reuses_lanes")
    incident = sidecar.incident()
    assert (verdict(incident), incident["evidence"]["group_description"]) == (("stuck", [1], []), "last")
    assert sidecar.by_rank("last_finished_sequence", group="9") == dict.fromkeys(range(3), 3)


def test_collectives_that_catch_up_with_a_messages_number_are_not_ended_by_it(sidecar, start, backend):
    ranks = start("nccl_faults.sends_past_the_collectives")
    assert verdict(sidecar.incident()) == ("absent", [1], [])
    assert (positions(sidecar, "started", backend)[0], positions(sidecar, "finished", backend)[0]) == (13, 3)
    ranks.allow("arrive")
    assert sidecar.incident(lambda found: not found["open"])["close_reason"] == "job_moved_on"


@needs_null_works
@pytest.mark.only("nccl")
def test_a_status_that_may_be_a_messages_makes_no_gpu_look_stuck(sidecar, start, backend):
    start("nccl_healthy.shares_a_number").reach("end")
    until(lambda: positions(sidecar, "finished", backend).get(1) == 4, "the collective")
    began = time.monotonic()
    stays_quiet(sidecar, lambda: time.monotonic() - began)
    assert (positions(sidecar, "started", backend)[0], positions(sidecar, "finished", backend)[0]) == (4, 3)


def test_ends_are_seen_after_a_late_install(sidecar, start, backend):
    ranks = start("nccl_healthy.installs_late", RANKWATCH="0").reach("end")
    until(lambda: positions(sidecar, "finished", backend) == dict.fromkeys(range(3), 9), "the ends")
    finish(sidecar, ranks)


@pytest.mark.only("nccl")
@pytest.mark.parametrize(
    "env",
    [pytest.param({"TORCH_FR_BUFFER_SIZE": "0"}, marks=needs_null_works), {"TORCH_NCCL_BLOCKING_WAIT": "1"}],
)
def test_ends_that_cannot_be_seen_are_a_blind_spot_and_no_incident(sidecar, start, env):
    ranks = start("nccl_healthy.pipelines", **env).reach("end")
    until(lambda: [spot for job in sidecar.jobs() for spot in job["blind_spots"] if "observed" in spot], "it")
    finish(sidecar, ranks)


@needs_null_works
@pytest.mark.only("nccl")
def test_the_status_is_read_only_when_it_is_needed_and_safe(unstarted_sidecar, start):
    sidecar = unstarted_sidecar.start(stall_after="10m")
    ranks = start("nccl_healthy.counts_status_reads", size=2)
    finish(sidecar, ranks)
    reads = ranks.result(0)
    assert reads["asynchronous"] == 0 and reads["making a communicator"] <= 1 and reads["synchronous"] >= 3
