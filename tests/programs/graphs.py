"""Jobs whose collectives are in CUDA graphs. Where one rank has a fault, that is rank 1."""

import os

import gpu
import kit
import torch
import torch.distributed as dist
from gpu import FOR_EVER, all_reduce, compute, on_gpu, tensor
from torch.distributed import _functional_collectives as functional


class _Reduces(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        dist.all_reduce(result := torch.empty_like(values))
        return result

    backward = forward


def _step(elements=8):
    """A function that runs two collectives, by the kind of graph that the test has named."""
    values, kind = tensor(elements), os.environ.get("GRAPH")
    if kind == "callables":
        values.requires_grad_()
        graphed = torch.cuda.make_graphed_callables(_Reduces.apply, (values,))
        return lambda: graphed(values).backward(tensor(elements))
    if kind == "compile":

        @torch.compile(backend="cudagraphs")
        def compiled(values):
            return functional.all_reduce(functional.all_reduce(values, "sum", "0"), "sum", "0") + 1

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            compiled(values)

        step(), step()  # the first warms up, and the second captures
        return step
    return gpu.capture(lambda: (dist.all_reduce(values), dist.all_reduce(values))).replay


def _ready(*steps):
    gpu.settle()
    kit.line_up("captured")
    return steps


@on_gpu()
def stops_replaying(rank):
    (step,) = _ready(_step())
    for index in range(8):
        if (rank, index) == (1, 5):
            kit.hang()
        step()


@on_gpu()
def replays_another(rank):
    usual, other = _ready(_step(), _step(9))
    for index in range(8):
        other() if (rank, index) == (1, 5) else usual()


@on_gpu()
def never_reaches_a_replay(rank):
    (step,) = _ready(_step())
    for index in range(8):
        if (rank, index) == (1, 5):
            compute(FOR_EVER)
        step()


@on_gpu()
def one_runs_eagerly(rank):
    (step,) = _ready(_step())
    for _ in range(20):
        all_reduce(2) if rank == 1 else step()
        all_reduce()
