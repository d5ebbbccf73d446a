"""A replay issues the operations that its graph captured."""

import pytest
import torch

from support.evidence import call_of, place
from support.gpus import finish, positions, sole_incident

needs_accelerator_graphs = pytest.mark.skipif(
    not hasattr(getattr(torch, "accelerator", None), "Graph"), reason="needs torch.accelerator.Graph"
)
ACCELERATOR = pytest.param("accelerator", marks=needs_accelerator_graphs)
CUDA = pytest.param("cuda", marks=pytest.mark.essential)


@pytest.mark.parametrize("graph", [CUDA, ACCELERATOR])
def test_calls_take_their_numbers_when_replayed_and_still_work(sidecar, start, backend, graph):
    ranks = start("nccl_healthy.captures_a_graph", GRAPH=graph, RANKWATCH_DEVICE_TIMING="1")
    assert finish(sidecar, ranks)["blind_spots"] == []
    assert ranks.result(0) == 3 and positions(sidecar, "started", backend) == dict.fromkeys(range(3), 6)


def test_a_rank_may_run_eagerly_what_the_others_replay(sidecar, start, backend):
    assert finish(sidecar, start("graphs.one_runs_eagerly"))["blind_spots"] == []
    assert positions(sidecar, "finished", backend) == dict.fromkeys(range(3), 63)


@pytest.mark.only("nccl")
@pytest.mark.parametrize("graph", [CUDA, ACCELERATOR, "callables", "compile"])
def test_a_rank_that_stops_replaying_is_absent(unstarted_sidecar, start, graph):
    # Compiling takes each rank its own time.
    sidecar = unstarted_sidecar.start(**{"stall_after": "10s"} if graph == "compile" else {})
    start("graphs.stops_replaying", GRAPH=graph).reach("captured")
    assert place(sole_incident(sidecar, ("absent", [1], []))) == ("all_reduce", "0")


def test_another_graph_is_a_mismatch(sidecar, start):
    start("graphs.replays_another")
    assert call_of(sole_incident(sidecar, ("mismatch", [1], [])), 1)["arguments"] == "float32[9] op=sum"


@pytest.mark.only("nccl")
def test_a_gpu_that_never_reaches_a_replay(sidecar, start):
    start("graphs.never_reaches_a_replay")
    assert "has not reached all_reduce 14 " in sole_incident(sidecar, ("stuck", [1], []))["summary"]
