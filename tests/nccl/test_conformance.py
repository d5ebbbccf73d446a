"""Holds the native tap to the events of the Python tap, on NCCL."""

import signal

import pytest

from rankwatch.common.failures import FailureCode
from rankwatch.proto import ring as layout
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


@pytest.mark.parametrize(("program", "calls"), [("waits_for_one_of_two", 2), ("returns_slowly", 1)])
def test_an_asynchronous_collective_is_timed_only_if_the_job_waits_for_it(on_both, program, calls):
    timed = []

    def count_durations(ranks, wire):
        let_go(ranks, wire)
        timed.append(list(wire.everything(0).events.kinds).count(layout.TIMED))

    seen, jobs = on_both(f"conformance_on_gpu.{program}", finish=count_durations, RANKWATCH_DEVICE_TIMING="1")
    assert [each.start_flags for each in seen["native"]] == [layout.BEING_TIMED] * calls * ROUNDS
    assert timed == [2 * ROUNDS] * 2  # the time since the call, and the wait
    assert calls_in_python(jobs) == {"python": calls, "native": 0}


def test_a_known_call_that_is_coalesced_or_captured(on_both):
    seen, jobs = on_both(
        "conformance_on_gpu.batches_and_graphs", finish=let_go, RANKWATCH_DEVICE_TIMING="4096"
    )
    assert endings(seen) == {"END": 4 * ROUNDS} and calls_in_python(jobs) == {"python": 7, "native": 1}


@pytest.mark.parametrize(("blocking", "ending"), [("0", "END"), ("1", "UNOBSERVED")])
def test_messages_and_batches(on_both, backend, blocking, ending):
    options = {"RANKWATCH_DEVICE_TIMING": "4096", "TORCH_NCCL_BLOCKING_WAIT": blocking}
    seen, jobs = on_both("conformance_on_gpu.messages_and_batches", finish=let_go, **options)
    assert endings(seen) == {ending: 8 * ROUNDS} and calls_in_python(jobs) == {"python": 11, "native": 0}


def test_synchronous_batches(on_both):
    seen, jobs = on_both("conformance_on_gpu.synchronous_batches", finish=let_go)
    assert endings(seen) == {"END": ROUNDS + 1} and calls_in_python(jobs) == {"python": 3, "native": 1}


def test_messages_that_linger_say_who_waits_for_them(on_both):
    seen, jobs = on_both("conformance_on_gpu.messages_linger", finish=let_go)
    assert endings(seen) == {"END": 5 * ROUNDS} and calls_in_python(jobs)["native"] == 0
    expected = [layout.POSTED, 0, layout.WAITED, layout.WAITED, layout.WAITED | layout.BATCHED]
    for operations in seen.values():
        for operation, flags in zip(operations[-5:], expected, strict=True):
            assert flags | layout.NOT_REACHED in operation.pending


def test_a_new_call_in_a_known_batch(on_both):
    seen, jobs = on_both("conformance_on_gpu.a_batch_changes", finish=let_go)
    assert endings(seen) == {"END": 2 * ROUNDS + 1} and calls_in_python(jobs) == {"python": 4, "native": 2}


@pytest.mark.fake_gpu
@pytest.mark.only("nccl")
def test_a_known_batch_whose_launch_blocks(on_both):
    seen, jobs = on_both("conformance_on_gpu.a_batch_is_held_up", finish=let_go, FAKE_CUDA_QUEUE="1")
    assert endings(seen) == {"END": 2 * ROUNDS} and calls_in_python(jobs)["native"] == 0
    for *_, send, receive in seen.values():
        assert layout.BLOCKING in send.pending and layout.BLOCKING | layout.BATCHED in receive.pending


@pytest.mark.only("nccl")
def test_a_batch_of_a_collective_and_a_message(on_both):
    seen, jobs = on_both("conformance_on_gpu.a_batch_is_mixed", finish=let_go)
    assert endings(seen) == {"END": 2 * ROUNDS} and calls_in_python(jobs) == {"python": 3, "native": 0}


@pytest.mark.only("nccl")
def test_the_numbers_of_known_messages_end_no_collective(on_both):
    seen, _ = on_both("conformance_on_gpu.messages_keep_level", finish=let_go)
    assert all(each[-1].ending == "END" and each[-1].seconds > 1.4 for each in seen.values())


def test_replays(on_both):
    replays = []

    def read_replays(ranks, wire):
        let_go(ranks, wire)
        replays.append(wire.replays(0))

    seen, jobs = on_both("conformance_on_gpu.replays", finish=read_replays)
    assert replays[0] == replays[1] and calls_in_python(jobs) == {"python": 3, "native": 0}
    assert [each[0] for each in replays[1]].count("REPLAY_END") == 3 * ROUNDS
    assert seen["native"][-1].step == ROUNDS


@needs_a_late_abort
@pytest.mark.only("nccl")
@pytest.mark.parametrize("handle", ["", "_with_a_work", "_in_a_batch"])
@pytest.mark.parametrize(
    ("program", "code"),
    [("times_out", "TIMEOUT"), pytest.param("network_breaks", "COMMUNICATION", marks=pytest.mark.fake_gpu)],
)
def test_a_known_call_fails(on_both, program, code, handle):
    def kill_once_failed(ranks, wire):
        until(lambda: any(batch.failures for batch in wire.batches[0]), "the failure")
        ranks.signal(signal.SIGKILL)

    seen, _ = on_both(f"conformance_on_gpu.{program}{handle}", finish=kill_once_failed)
    calls = 2 if handle == "_in_a_batch" else 1
    assert endings(seen) == {"END": calls * (ROUNDS - 1), "FAILED": calls}
    failure = seen["native"][-1].failure
    assert FailureCode(failure.code).name == code and f"SeqNum={ROUNDS}" in failure.text
