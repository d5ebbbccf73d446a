"""Real DDP jobs that are bound by input, compute and communication are told apart."""

import pytest

from support.ranks import PTRACE_DENIED
from support.sidecar import verdict
from support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.measures_time]


def split_of(sidecar, ranks, seconds=15):
    def measured():
        split = sidecar.jobs() and sidecar.report()["step_split"]
        return split and split["steps"] * split["seconds"] >= seconds

    until(measured, lambda: f"{seconds} s of steps:\n{ranks.logs()}", 90)
    ranks.allow("end")
    ranks.succeed()
    sidecar.ended_jobs()
    split = sidecar.report()["step_split"]
    print(split["summary"])
    return split


@pytest.mark.parametrize(
    ("program", "workers", "bound_by"),
    [
        ("by_input", 0, "input"),
        ("by_input", 1, "input"),
        ("by_one_ranks_input", 0, "input"),
        ("by_input_in_turn", 0, "input"),
        ("by_compute", 1, "compute"),
        ("by_communication", 1, "communication"),
    ],
)
def test_a_job_is_bound_by_what_it_was_made_to_be(sidecar, start, program, workers, bound_by):
    split = split_of(sidecar, start(f"bound.{program}", size=2, WORKERS=str(workers)))
    assert split["bound_by"] == bound_by, split["summary"]


def test_a_slow_loader_on_another_host_is_found(cluster):
    ranks = cluster.start("bound.by_one_ranks_input", host_of=[0, 1])
    split = split_of(cluster[0], ranks)
    assert split["bound_by"] == "input", split["summary"]


def test_without_ptrace_a_slow_loader_is_not_called_compute(sidecar, start):
    split = split_of(sidecar, start("bound.by_input", size=2, **PTRACE_DENIED))
    assert (split["bound_by"], split["input_seconds"]) == ("", None)
    assert "ptrace is denied" in split["summary"]


@pytest.mark.both_taps
def test_a_transfer_that_compute_hides_is_not_exposed(sidecar, start):
    ranks = start("bound.asynchronously", size=2)
    split = split_of(sidecar, ranks)
    assert split["communication_seconds"] < ranks.result(0) + 0.01 and split["caveats"] == ["no_loader"]


def test_a_worker_that_is_only_out_of_phase_makes_no_straggler(sidecar, start):
    split = split_of(sidecar, start("bound.by_input_out_of_phase", size=2, WORKERS="1"), seconds=25)
    assert split["bound_by"] == "input" and sidecar.incidents() == []
    caused = sidecar.by_rank("caused_wait_seconds_total")
    assert max(caused.values()) > 0.15 * 25  # which would have been enough


def test_a_worker_that_is_slower_makes_a_straggler(sidecar, start):
    start("bound.by_the_slower_worker", size=2, WORKERS="1")
    assert verdict(sidecar.incident()) == ("straggler", [1], [])
