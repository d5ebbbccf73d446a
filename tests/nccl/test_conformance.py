"""Holds the native tap to the events of the Python tap, on NCCL."""

import signal

import pytest

from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import ingest_pb2 as ingest
from support.conformance import ROUNDS, calls_in_python, endings
from support.gpus import needs_a_late_abort
from support.waiting import until


def let_go(ranks, wire):
    ranks.allow("end")
    ranks.succeed()


def test_collectives(on_both):
    seen, jobs = on_both("conformance_on_gpu.collectives", finish=let_go)
    assert endings(seen) == {"END": 4 * ROUNDS} and calls_in_python(jobs) == {"python": 4, "native": 0}
    assert all(each.seconds > 0.5 and each.pending for each in seen["native"][-4:])


def test_collectives_with_no_watchdog(on_both):
    seen, jobs = on_both("conformance_on_gpu.collectives", finish=let_go, TORCH_NCCL_BLOCKING_WAIT="1")
    assert endings(seen) == {"UNOBSERVED": 4 * ROUNDS} and calls_in_python(jobs) == {"python": 4, "native": 0}


def test_new_sizes(on_both):
    seen, jobs = on_both("conformance_on_gpu.sizes_change", finish=let_go)
    sizes = [(each.signature.elements, each.ending) for each in seen["native"]]
    assert sizes == [(1 + n, "END") for n in range(ROUNDS)]
    assert calls_in_python(jobs) == {"python": 1, "native": 0}


def test_a_known_call_whose_parts_become_uneven_does_not_end_at_once(on_both):
    def kill_in_the_last_round(ranks, wire):
        ranks.reach("last")
        until(lambda: any(len(each.parts) for batch in wire.batches[0] for each in batch.signatures), "it")
        ranks.signal(signal.SIGKILL)

    seen, _ = on_both("conformance_on_gpu.parts_become_uneven", finish=kill_in_the_last_round)
    assert endings(seen) == {"END": ROUNDS - 1, None: 1}


def test_the_same_operations_are_timed(on_both):
    seen, _ = on_both("conformance_on_gpu.collectives", finish=let_go, RANKWATCH_DEVICE_TIMING="4")
    assert 5 < sum(each.start_flags == layout.BEING_TIMED for each in seen["native"]) < 30


def test_a_known_call_that_is_coalesced_or_captured(on_both):
    seen, jobs = on_both("conformance_on_gpu.batches_and_graphs", finish=let_go)
    assert endings(seen) == {"END": 4 * ROUNDS} and calls_in_python(jobs) == {"python": 5, "native": 4}


@needs_a_late_abort
@pytest.mark.only("nccl")
@pytest.mark.parametrize("handle", ["", "_with_a_work"])
@pytest.mark.parametrize(
    ("program", "code"),
    [("times_out", "TIMEOUT"), pytest.param("network_breaks", "COMMUNICATION", marks=pytest.mark.fake_gpu)],
)
def test_a_known_call_fails(on_both, program, code, handle):
    def kill_once_failed(ranks, wire):
        until(lambda: any(batch.failures for batch in wire.batches[0]), "the failure")
        ranks.signal(signal.SIGKILL)

    seen, _ = on_both(f"conformance_on_gpu.{program}{handle}", finish=kill_once_failed)
    assert endings(seen) == {"END": ROUNDS - 1, "FAILED": 1}
    failure = seen["native"][-1].failure
    assert ingest.FailureCode.Name(failure.code).endswith(code) and f"SeqNum={ROUNDS}" in failure.text
