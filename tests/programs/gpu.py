"""Jobs on real GPUs and real NCCL, one GPU for each rank."""

import os
import time
from datetime import timedelta

import kit
import torch
import torch.distributed as dist


def on_gpu(timeout=120):
    def wrap(program):
        @kit.initialises_itself
        def initialised(rank):
            torch.cuda.set_device(0 if "ONE_GPU" in os.environ else rank)
            dist.init_process_group(os.environ.get("BACKEND", "nccl"), timeout=timedelta(seconds=timeout))
            all_reduce(3)
            torch.cuda.synchronize()
            kit.line_up("warm")
            program(rank)
            torch.cuda.synchronize()
            kit.pause("end")

        return initialised

    return wrap


def all_reduce(times=1, elements=8, **options):
    for _ in range(times):
        dist.all_reduce(torch.ones(elements, device="cuda"), **options)


def long_kernel(seconds):
    """The clock's rate is measured, since GPUs differ."""
    began, trial = time.monotonic(), 100_000_000
    torch.cuda._sleep(trial)
    torch.cuda.synchronize()
    torch.cuda._sleep(int(trial * seconds / (time.monotonic() - began)))


@on_gpu()
def behind_a_long_kernel(rank):
    kit.pause("enqueue")
    long_kernel(8)
    all_reduce()
    all_reduce(async_op=True)


@on_gpu(timeout=20)
def times_out(rank):
    long_kernel(60)
    all_reduce()


@on_gpu()
def captures_a_graph(rank):
    value, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value += 1
        dist.all_reduce(value)
    graph.replay()
    all_reduce()
    kit.report(value[0].item())


@on_gpu()
def measures_memory(rank):
    for _ in range(50):
        dist.all_reduce(torch.ones(2**24, device="cuda"), async_op=True).wait()
        all_reduce(elements=2**24)
        torch.cuda.synchronize()
    contexts = [
        index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)
    ]
    kit.report({"peak": torch.cuda.max_memory_allocated(), "contexts": contexts})


@on_gpu()
def one_rank_hangs(rank):
    if rank == 1:
        kit.hang()
    all_reduce(20)


@on_gpu()
def pipeline(rank):
    for _ in range(20):
        calls = (dist.isend, (rank + 1) % kit.SIZE), (dist.irecv, (rank - 1) % kit.SIZE)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(op, torch.ones(8, device="cuda"), peer) for op, peer in calls]
        ):
            work.wait()
        all_reduce()


@on_gpu()
def one_slow_gpu(rank):
    for _ in range(600):
        torch.cuda._sleep(100_000_000 if rank == 1 else 50_000_000)
        all_reduce()
        torch.cuda.synchronize()
