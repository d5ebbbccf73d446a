"""Timeouts, aborts, and errors of the network and of a GPU."""

import re
import signal

import pytest
import torch

from support.evidence import named
from support.gpus import needs_a_late_abort, needs_real_nccl, positions, sole_incident
from support.sidecar import verdict
from support.waiting import until

ABSENT = ("absent", [1], [])
ILLEGAL_ADDRESS = "700", "an illegal memory access", "neither"
ASSERT = "710", "device-side assert", "code"
ECC = "214", "uncorrectable ECC error", "hardware"


@pytest.mark.essential
def test_a_timeout_is_evidence_against_the_absent_rank(sidecar, start, backend):
    ranks = start("nccl_faults.times_out")
    if backend == "nccl":
        until(lambda: ranks.statuses()[::2] == [-signal.SIGABRT] * 2, "the aborts")

    def tells_of_it(found):
        """NCCL2 and torch 2.6 can abort before the hooks have seen the error."""
        seen = [each for each in found["evidence"]["consequences"] if each["code"] == "timeout"]
        notes = [note for note in found["evidence"]["notes"] if "past its timeout" in note]
        return any(
            "SeqNum=" in text
            for text in [each["text"] for each in seen]
            + notes * (backend == "nccl2" or torch.__version__ < "2.7")
        )

    assert verdict(sidecar.incident(tells_of_it)) == ABSENT


@pytest.mark.skipif(torch.__version__ < "2.7", reason="on 2.6 both taps wrap the call to read its reduce op")
@pytest.mark.only("nccl")
def test_torchs_stack_of_a_timeout_begins_with_the_call(sidecar, start):
    ranks = start("nccl_faults.times_out", TORCH_FR_BUFFER_SIZE="100", TORCH_NCCL_TRACE_BUFFER_SIZE="100")
    top = until(lambda: re.search(r"#0 (.*)\n", ranks.log(2)), ranks.logs)[1]
    assert re.fullmatch(r"all_reduce from .*/torch/distributed/distributed_c10d.py:\d+", top)


@needs_a_late_abort
@pytest.mark.only("nccl")
@pytest.mark.parametrize("with_a_work", ["", "1"])
def test_a_ranks_own_timeout_is_not_taken_for_its_peers(sidecar, start, with_a_work):
    start("nccl_faults.times_out_a_moment_later", TORCH_NCCL_PROPAGATE_ERROR="1", WITH_A_WORK=with_a_work)
    until(lambda: len(sidecar.samples("failures_total")) == 2, "both failures")
    assert sidecar.by_rank("failures_total", code="timeout") == {0: 1, 2: 1}


@pytest.mark.fake_gpu
def test_a_communication_error_blames_nobody(sidecar, start):
    start("nccl_faults.network_breaks", TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
    incident = sidecar.incident()
    (failure,) = incident["evidence"]["consequences"]
    assert (verdict(incident), failure["code"]) == (("failed", [], []), "communication")
    assert "communication error (SeqNum=4)" in failure["text"]


def test_a_killed_rank_is_named(sidecar, start):
    start("nccl_faults.is_killed")
    assert sole_incident(sidecar, ("exited", [1], []))["points_at"] != "hardware"


@pytest.mark.fake_gpu
@needs_real_nccl
def test_the_errors_of_a_killed_ranks_peers_are_only_consequences(sidecar, start):
    ranks = start("nccl_faults.is_killed", NCCL_SHM_DISABLE="1", NCCL_DEBUG="WARN")
    until(lambda: "Connection closed by remote peer" in ranks.log(2), ranks.logs)
    incident = sidecar.incident(lambda found: found["evidence"]["consequences"])
    assert verdict(incident) == ("exited", [1], []) and len(sidecar.incidents()) == 1


def test_an_abort_is_a_failure_and_not_an_end(sidecar, start, backend):
    ranks = start("nccl_faults.aborts_its_group")
    sidecar.incident()
    ranks.allow("abort")
    until(lambda: sidecar.by_rank("failures_total", code="aborted") == {0: 1}, "the abort")
    assert positions(sidecar, "finished", backend)[0] == 3 and verdict(sidecar.incident()) == ABSENT


@pytest.mark.fake_gpu
@pytest.mark.parametrize(("error", "text", "points_at"), [ILLEGAL_ADDRESS, ECC])
@pytest.mark.full_matrix
def test_the_native_tap_gets_out_the_error_for_which_the_watchdog_aborts(
    sidecar, start, tap, backend, error, text, points_at
):
    ranks = start("nccl_faults.gpu_fails_with_work_pending", CUDA_ERROR=error)
    incident = sidecar.incident()
    if tap == "native":
        assert (incident["culprits"], incident["points_at"]) == ([1], points_at)
        assert text in named(incident)["exception"]["text"]
    else:
        assert incident["culprits"] in ([1], *([[]] if backend == "nccl2" else []))
    if backend == "nccl":
        assert "terminate called after throwing an instance of 'c10::DistBackendError'" in ranks.log(1)


@pytest.mark.fake_gpu
@pytest.mark.only("nccl")
@pytest.mark.parametrize(("error", "text", "points_at"), [ILLEGAL_ADDRESS, ASSERT, ECC])
def test_only_an_error_that_proves_it_points_at_hardware(sidecar, start, error, text, points_at):
    start("nccl_faults.gpu_fails", CUDA_ERROR=error)
    incident = sidecar.incident()
    assert (verdict(incident), incident["points_at"]) == (("exited", [1], []), points_at)
    assert text in incident["summary"] and "asynchronously reported" not in incident["summary"]


@pytest.mark.only("nccl")
def test_a_gpu_that_is_not_there_points_at_the_code(sidecar, start):
    start("nccl_faults.asks_for_a_missing_gpu")
    incident = sidecar.incident()
    assert (verdict(incident), incident["points_at"]) == (("exited", [1], []), "code")
    assert "CUDA_VISIBLE_DEVICES" in incident["advice"]
