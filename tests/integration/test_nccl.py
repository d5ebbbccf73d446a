"""The real tap, NCCL completion, relay and sidecar, on a backend that behaves as NCCL does."""

import pytest
import torch

from support.sidecar import verdict
from support.waiting import until

FLAVOURS = ["2.6", "2.8", "nccl2"]

needs_null_works = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="every call has a Work before torch 2.8"
)


def positions(sidecar, name, rank, **labels):
    return sidecar.by_rank(f"last_{name}_sequence", group="0", **({"backend": "nccl"} | labels)).get(rank)


def finish(sidecar, ranks, last, backend="nccl"):
    """Once the last collective has ended on all ranks."""

    def finished():
        return sidecar.by_rank("last_finished_sequence", group="0", backend=backend)

    ranks.reach("end")
    until(
        lambda: finished() == dict.fromkeys(range(ranks.size), last), lambda: f"the last ends: {finished()}"
    )
    ranks.allow("end")
    ranks.succeed()
    (job,) = sidecar.ended_jobs()
    assert sidecar.incidents() == [] and "rankwatch" not in ranks.logs()
    return job


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_an_operation_ends_when_the_device_has_finished_it_and_not_before(
    unstarted_sidecar, on_device, flavour
):
    sidecar = unstarted_sidecar.start(stall_after="10m")
    backend = {"backend": "nccl2" if flavour == "nccl2" else "nccl"}
    ranks = on_device("nccl.ends_when_finished", size=2, FLAVOUR=flavour).reach("enqueue")
    until(lambda: positions(sidecar, "finished", 1, **backend) == 3, "the first ends")
    ranks.allow("enqueue")
    until(lambda: sidecar.by_rank("oldest_pending_seconds", **backend).get(1, 0) > 1, "a second to pass")
    assert (positions(sidecar, "started", 1, **backend), positions(sidecar, "finished", 1, **backend)) == (
        7,
        3,
    )
    ranks.allow("arrive")
    assert finish(sidecar, ranks, 7, **backend)["blind_spots"] == []


def test_numbers_of_messages_in_the_status_end_no_collective_and_leave_none_stuck(
    unstarted_sidecar, on_device
):
    sidecar = unstarted_sidecar.start(stall_after="3s")
    ranks = on_device("nccl.messages_overwrite_the_status", size=2)
    assert verdict(sidecar.incident()) == ("absent", [1], [])
    assert (positions(sidecar, "started", 0), positions(sidecar, "finished", 0)) == (4, 3)
    ranks.allow("arrive")
    assert sidecar.incident(lambda found: not found["open"])["closed_because"] == "the job moved on"


@pytest.mark.parametrize(
    ("program", "env"),
    [
        pytest.param("without_recorder", {}, marks=needs_null_works),
        ("ends_when_finished", {"TORCH_NCCL_BLOCKING_WAIT": "1"}),
    ],
)
def test_ends_that_cannot_be_seen_are_unobserved_and_no_incident(sidecar, on_device, program, env):
    ranks = on_device(f"nccl.{program}", size=2, **env).reach("enqueue")
    until(
        lambda: [spot for job in sidecar.jobs() for spot in job["blind_spots"] if "observed" in spot],
        "the gap",
    )
    ranks.allow("enqueue")
    ranks.allow("arrive")
    finish(sidecar, ranks, 7 if program == "without_recorder" else 0)


@needs_null_works
def test_a_status_that_may_be_a_messages_makes_no_device_look_stuck(sidecar, on_device):
    ranks = on_device("nccl.a_message_and_a_collective_share_a_number").reach("collective")
    until(
        lambda: sum(s.value for s in sidecar.samples("collective_duration_seconds_count")) == 17, "all ends"
    )
    ranks.allow("collective")
    until(lambda: positions(sidecar, "finished", 1) == 4, "the collective")
    with pytest.raises(AssertionError, match="gave up"):
        until(sidecar.incidents, "an incident that must not come", seconds=4)
    assert (positions(sidecar, "started", 0), positions(sidecar, "finished", 0)) == (4, 3)


def test_calls_under_graph_capture_take_no_number(sidecar, on_device):
    job = finish(sidecar, on_device("nccl.captures_a_graph"), 5)
    assert sidecar.by_rank("last_started_sequence", backend="nccl") == {0: 5, 1: 5, 2: 5}
    assert job["blind_spots"] == [
        "ranks 0-2: it replays CUDA graphs, whose operations and ends are unobserved"
    ]


def test_no_tensor_is_kept_alive(sidecar, on_device):
    assert on_device("nccl.holds_no_tensor", size=2).reach("reported").result(0) == [True, True]


@pytest.mark.parametrize(
    ("program", "last"), [("runs_ahead", 100), ("pipelines", 41), ("saves_in_the_background", 30)]
)
def test_healthy_jobs_raise_nothing(sidecar, on_device, program, last):
    finish(sidecar, on_device(f"nccl.{program}"), last)
    assert (positions(sidecar, "finished", 0, backend="gloo") > 0) == (program == "saves_in_the_background")


@pytest.mark.parametrize(
    ("program", "size", "expected"),
    [
        ("hangs", 3, ("absent", [1], [])),
        ("mismatches", 3, ("mismatch", [1], [])),
        ("loses_a_device", 3, ("stuck", [1], [])),
        ("nothing_finishes", 3, ("stuck", [], [])),
        ("ring_stalls", 4, ("absent", [1], [])),
        ("shares_a_gpu", 3, ("mismatch", [], [0, 1])),
    ],
)
def test_faults_are_diagnosed_live(sidecar, on_device, program, size, expected):
    on_device(f"nccl.{program}", size=size)
    incident = sidecar.incident(lambda found: verdict(found) == expected)
    assert len([line for line in sidecar.log.splitlines() if incident["id"] in line]) == 1
    assert (
        incident["evidence"]["ranks"] == []
        or incident["evidence"]["ranks"][0]["placement"]["device"] != "cpu"
    )
    if program == "shares_a_gpu":
        assert incident["summary"] == "Ranks 0-1 of default_pg are on one GPU, GPU-1."
        assert sidecar.by_rank("rank_info", UUID="GPU-2", gpu_name="Stand-in") == {2: 1}


@pytest.mark.parametrize("flavour", ["2.6", "2.8"])
def test_a_timeout_gets_out_before_the_watchdog_aborts(sidecar, on_device, flavour):
    ranks = on_device("nccl.times_out", FLAVOUR=flavour)
    until(lambda: ranks.statuses()[::2] == [-6, -6], "the aborts")
    incident = sidecar.incident(
        lambda found: [c for c in found["evidence"]["consequences"] if 2 in c["ranks"]]
    )
    (timeout,) = incident["evidence"]["consequences"]
    assert (
        verdict(incident) == ("absent", [1], [])
        and timeout["code"] == "timeout"
        and "SeqNum=" in timeout["text"]
    )


def test_an_abort_before_the_error_was_seen_still_names_the_operation_and_its_timeout(sidecar, on_device):
    on_device("nccl.aborts_at_once")
    incident = sidecar.incident(lambda found: found["evidence"]["notes"])
    assert verdict(incident) == ("absent", [1], [])
    assert "the all_reduce on" in incident["evidence"]["notes"][0]
    assert "was past its timeout of 4.0 s" in incident["evidence"]["notes"][0]


def test_a_communication_error_blames_nobody(sidecar, on_device):
    ranks = on_device("nccl.network_breaks").reach("break")
    until(lambda: positions(sidecar, "finished", 0) == 3, "the first ends")
    ranks.allow("break")
    incident = sidecar.incident()
    assert verdict(incident) == ("failed", [], []) and "communication error (SeqNum=4)" in incident["summary"]


def test_an_abort_is_a_failure_and_not_an_end(sidecar, on_device):
    import torch.distributed as dist

    if not hasattr(dist.ProcessGroup, "abort"):
        pytest.skip("groups have no abort before torch 2.7")
    ranks = on_device("nccl.aborts_its_group")
    sidecar.incident()
    ranks.allow("abort")
    until(lambda: sidecar.by_rank("failures_total", code="aborted") == {0: 1}, "the abort")
    assert positions(sidecar, "finished", 0) == 3 and verdict(sidecar.incident()) == ("absent", [1], [])
