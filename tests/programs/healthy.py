"""Jobs with nothing wrong."""

import asyncio
import os
import signal
import sys
import time

import kit
import torch
import torch.distributed as dist
from kit import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor


def short(rank):
    all_reduce(5)


def trains(rank):
    kit.warm_up()
    kit.report(kit.train_until("end"))


def exits_when_told(rank):
    """Rank 0 goes first, so that the others lose it inside a collective."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    kit.warm_up()
    kit.line_up("ready")
    all_reduce() if rank else kit.hang()


def has_used_asyncio(rank):
    """In the way that ASYNCIO names. Rank 0 waits outside any collective, and the others inside one."""
    way, loop = os.environ["ASYNCIO"], asyncio.new_event_loop()
    loop.add_signal_handler(signal.SIGTERM, sys.exit, 1)
    if way.startswith("closed"):
        loop.close()
    if way.endswith("own_handler"):
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    kit.warm_up()
    kit.line_up("ready")
    if rank:
        all_reduce()
    loop.run_forever() if way == "running" else kit.hang()


def idles(rank):
    kit.warm_up()
    kit.line_up("ready")
    kit.hang()


def trains_in_bursts(rank):
    kit.warm_up()
    kit.pause("burst")
    all_reduce(500)
    kit.reach("done")
    kit.report(3 + 500 + kit.train_until("end"))


def overflows_its_ring(rank):
    alone = kit.own_group(*[[member] for member in range(kit.SIZE)])
    kit.warm_up()
    kit.pause("burst")
    all_reduce(34_000, group=alone)
    kit.line_up("done")
    kit.train_until("end")


def _losses(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 16)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(1 + kit.RANK)
    losses = []
    for _ in range(20):
        batch = torch.randn(8, 16)
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    kit.report(losses)


def ddp(rank):
    _losses(torch.nn.parallel.DistributedDataParallel)


def fsdp2(rank):
    def shard(model):
        mesh = init_device_mesh("cpu", (kit.SIZE,))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        return model

    _losses(shard)


def dtensor(rank):
    whole = distribute_tensor(
        torch.arange(6.0), init_device_mesh("cpu", (kit.SIZE,)), [Shard(0)]
    ).full_tensor()
    assert whole.tolist() == list(range(6))


def compiled(rank):
    graphs = []

    def doubled_sum(x):
        x = x * 2
        dist.all_reduce(x)
        return x + 1

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    function = torch.compile(doubled_sum, backend=backend)
    for _ in range(3):
        assert function(torch.ones(2)).tolist() == [2.0 * kit.SIZE + 1] * 2
    assert len(graphs) == 1


def forks_loaders(rank):
    for _ in range(3):
        for _batch in torch.utils.data.DataLoader(range(2), num_workers=1):
            all_reduce()


def waits_late(rank):
    handles = [
        dist.isend(torch.ones(1), (rank + 1) % kit.SIZE),
        dist.irecv(torch.ones(1), (rank - 1) % kit.SIZE),
    ]
    handles.append(dist.reduce_scatter_tensor(torch.ones(1), torch.ones(kit.SIZE), async_op=True))
    time.sleep(3)
    for handle in handles:
        handle.wait()


def survives_a_refused_call(rank):
    if rank == 1:
        try:
            dist.all_gather_into_tensor(torch.ones(1), torch.ones(8))
        except (RuntimeError, ValueError):
            kit.report("refused")
    all_reduce(2)


@kit.initialises_itself
def initialises_twice(rank):
    for attempt, calls in enumerate((7, 2)):
        dist.init_process_group("gloo", f"file://{kit.FOLDER}/store{attempt}", rank=rank, world_size=kit.SIZE)
        all_reduce(calls)
        kit.pause(f"run{attempt}")
        dist.destroy_process_group()


def _spawned(index):
    os.environ.update(RANK=str(index), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    all_reduce(4)


@kit.initialises_itself
def spawns(rank):
    torch.multiprocessing.start_processes(_spawned, nprocs=2, start_method="fork")
