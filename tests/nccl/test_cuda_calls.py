"""The CUDA calls that the hooks add to a job's own, as the fake GPU counts them."""

from collections import Counter, namedtuple

import pytest

from support.gpus import with_and_without

pytestmark = pytest.mark.fake_gpu
Call = namedtuple("Call", "function thread gil capture library")
READS = {"cudaEventQuery", "cudaEventElapsedTime"}


@pytest.fixture
def added_calls(sidecar, start, backend):
    def is_steady(call):
        """torch's watchdog polls, and NCCL2 does so in each call too. Those counts differ from run to run."""
        polls = backend == "nccl2" and call.function == "cudaEventQuery" and "torch" in call.library
        return (call.thread == "main" and not polls) or call.thread.startswith("rankwatch")

    def counts(text):
        lines = (line.rsplit(",", 1) for line in text.splitlines())
        calls = {Call(*call.split(",")): int(count) for call, count in lines}
        return Counter({call: count for call, count in calls.items() if is_steady(call)})

    def by_what_the_job_did(**env):
        env["RANKWATCH_STALL_AFTER"] = "1m"  # the job has a long kernel, which may go unobserved
        watched, bare = with_and_without(sidecar, start, "nccl_healthy.counts_cuda_calls", 0, **env)
        return {name: counts(watched[name]) - counts(bare[name]) for name in watched}

    return by_what_the_job_did


def on_main(calls):
    return Counter(call.function for call in calls.elements() if call.thread == "main")


@pytest.mark.full_matrix
def test_a_trainer_only_records_and_never_with_the_gil_or_in_a_capture(added_calls):
    added = added_calls(RANKWATCH_DEVICE_TIMING="1")
    calls = sum(added.values(), Counter())
    assert not [call for call in calls if call.gil or call.capture]
    assert {(call.thread, call.function in READS) for call in calls if call.thread != "main"} == {
        ("rankwatch-gpu", True)
    }
    assert on_main(added["synchronous"]) == {"cudaEventRecordTimed": 200}
    assert on_main(added["asynchronous"]) == {"cudaEventRecordTimed": 300}
    assert on_main(added["graph"]) == {"cudaEventRecord": 4}


def test_with_one_hardware_queue_no_event_is_timed(added_calls):
    added = added_calls(RANKWATCH_DEVICE_TIMING="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    assert on_main(added["synchronous"]) == on_main(added["asynchronous"]) == {"cudaEventRecord": 100}
    assert "cudaEventElapsedTime" not in {call.function for calls in added.values() for call in calls}


def test_a_collective_that_is_not_timed_costs_one_record(added_calls):
    added = added_calls(RANKWATCH_DEVICE_TIMING="4096")
    assert on_main(added["synchronous"]) == on_main(added["asynchronous"]) == {"cudaEventRecord": 100}


def test_the_switch_leaves_no_call(added_calls):
    assert not any(added_calls(RANKWATCH_DEVICE_TIMING="0").values())
