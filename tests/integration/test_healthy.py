"""Correct jobs are watched, unchanged, and accused of nothing."""

import pytest
import torch

from support.waiting import until

pytestmark = pytest.mark.both_taps
needs_fsdp2_on_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU on torch 2.6")


@pytest.mark.parametrize("program", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2_on_cpu)])
def test_losses_are_bit_identical_with_and_without_the_hooks(sidecar, start, program):
    bare = start(f"healthy.{program}", size=2, RANKWATCH="0").succeed()
    assert sidecar.jobs() == []
    watched = start(f"healthy.{program}", size=2).succeed()
    assert [watched.result(rank) for rank in (0, 1)] == [bare.result(rank) for rank in (0, 1)]
    assert len(set(watched.result(0))) == 20
    sidecar.ended_jobs()
    started = sidecar.by_rank("last_started_sequence")
    assert started[0] == started[1] >= 20 and sidecar.by_rank("last_finished_sequence") == started
    assert sidecar.incidents() == [] and watched.warnings(0) == []


@pytest.mark.parametrize(
    ("program", "op", "calls"),
    [
        ("dtensor", "all_gather", 1),
        ("compiled", "all_reduce", 3),
        ("forks_loaders", "all_reduce", 6),
        ("waits_late", "reduce_scatter", 1),
        ("survives_a_refused_call", "all_reduce", 2),
    ],
)
def test_every_call_is_counted_and_none_is_an_incident(sidecar, start, program, op, calls):
    ranks = start(f"healthy.{program}").succeed()
    sidecar.ended_jobs()
    assert sidecar.by_rank("collectives_total", op=op) == dict.fromkeys(range(3), calls)
    assert len(set(sidecar.by_rank("last_started_sequence").values())) == 1
    assert sidecar.incidents() == [] and "rankwatch" not in ranks.logs()


def test_each_initialisation_is_a_new_run_that_replaces_the_series(sidecar, start):
    ranks = start("healthy.initialises_twice")
    runs = []
    for attempt, calls in enumerate((7, 2)):
        expected = dict.fromkeys(range(3), calls)
        until(lambda: sidecar.by_rank("last_started_sequence") == expected, f"{calls} calls")  # noqa: B023
        (job,) = sidecar.jobs()
        runs.append(job["run"])
        ranks.allow(f"run{attempt}")
    ranks.succeed()
    assert runs[0] != runs[1] and sidecar.ended_jobs()[0]["name"] == "train" and sidecar.incidents() == []


def test_a_new_run_takes_the_name_although_the_relays_of_the_last_are_late(sidecar, start):
    ranks = start("healthy.initialises_twice").reach("run0")
    until(lambda: sidecar.by_rank("last_started_sequence") == dict.fromkeys(range(3), 7), "the first run")
    (first,), late = sidecar.jobs(), ranks.relays()
    assert len(late) == 3
    for relay in late:
        relay.suspend()
    try:
        ranks.allow("run0")
        until(lambda: sidecar.jobs()[-1]["run"] != first["run"], "the second run")
        assert [job["name"] for job in sidecar.jobs()] == ["train"]
    finally:
        for relay in late:
            relay.resume()
    ranks.allow("run1")
    ranks.succeed()
    assert sidecar.ended_jobs()[0]["name"] == "train" and sidecar.incidents() == []


def test_ranks_that_a_script_forks_itself_are_watched(sidecar, start):
    start("healthy.spawns", size=1).succeed()
    sidecar.ended_jobs()
    assert sidecar.by_rank("last_started_sequence") == {0: 4, 1: 4} and sidecar.incidents() == []
