"""Real DDP jobs that are bound by input, compute and communication are told apart."""

import pytest

from support.ranks import PTRACE_DENIED
from support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.measures_time]

SECONDS = 15


def split_of(sidecar, ranks):
    def measured():
        split = sidecar.jobs() and sidecar.report()["step_split"]
        return split and split["steps"] * split["seconds"] >= SECONDS

    until(measured, lambda: f"{SECONDS} s of steps:\n{ranks.logs()}", 90)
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
    split = split_of(sidecar, start("bound.asynchronously", size=2))
    assert split["communication_seconds"] < 0.05 * split["seconds"] and split["caveats"] == ["no_loader"]
