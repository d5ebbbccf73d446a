"""DDP jobs that are bound by one thing each. They sleep in place of work, so that load matters little."""

import os
import time

import kit
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __init__(self, seconds):
        self._seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self._seconds(index))
        return torch.ones(8)


class Model(torch.nn.Module):
    """Its large parameters cost the backward pass little, and the all_reduce much."""

    def __init__(self, seconds, elements):
        super().__init__()
        self._seconds = seconds
        self.weights = torch.nn.ParameterList(torch.ones(elements) for _ in range(4))

    def forward(self, batch):
        time.sleep(self._seconds)
        return sum((weight[:8] * batch).sum() for weight in self.weights)


def _train(loading=lambda index: 0.005, computing=0.02, elements=8, hook=None):
    model = torch.nn.parallel.DistributedDataParallel(Model(computing, elements), bucket_cap_mb=1)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD([model.module.weights[0]], lr=0.0)
    for batch in DataLoader(Slow(loading), num_workers=int(os.environ.get("WORKERS", "0"))):
        model(batch).backward()
        optimizer.step()
        stop = torch.tensor([float(kit.allowed("end"))])
        dist.all_reduce(stop)
        if stop:
            return


def by_input(rank):
    _train(loading=lambda index: 0.15)


def by_one_ranks_input(rank):
    _train(loading=lambda index: 0.15 * (rank == 1))


def by_input_in_turn(rank):
    _train(loading=lambda index: 0.15 * (index % kit.SIZE == rank))


def by_compute(rank):
    _train(computing=0.15)


def by_communication(rank):
    """Each bucket goes round many times, since loopback is as fast as the copies that DDP makes."""

    def hook(state, bucket):
        data = bucket.buffer()
        rounds = [dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True).get_future() for _ in range(12)]
        return torch.futures.collect_all(rounds).then(lambda _: data)

    _train(elements=1_000_000, hook=hook)


def asynchronously(rank):
    """It computes for longer than its transfer takes, and only then waits.

    The transfer outlasts the 25 ms for which the native tap does not say who holds a handle.
    It reports its mean wait, since on a busy machine the transfer can take longer after all.
    """
    weight, data = torch.nn.Parameter(torch.ones(8)), torch.ones(40_000_000)
    optimizer, stop = torch.optim.SGD([weight], lr=0.0), torch.zeros(1)
    waits = []
    while not stop:
        work = dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True)
        time.sleep(0.5)
        began = time.monotonic()
        work.wait()
        stop = torch.tensor([float(kit.allowed("end"))])
        dist.all_reduce(stop)
        waits.append(time.monotonic() - began)
        optimizer.step()
    kit.report(sum(waits) / len(waits))


def pauses(rank):
    """Rank 0 computes alone for a few seconds, between stretches of training."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(8))], lr=0.0)
    step, stop = 0, torch.zeros(1)
    while not stop:
        step += 1
        until = time.monotonic() + 4 * (rank == 0 and step % 100 == 20)
        while time.monotonic() < until:
            sorted(str(each) for each in range(10_000))
        time.sleep(0.05)
        stop = torch.tensor([float(kit.allowed("end"))])
        torch.distributed.all_reduce(stop)
        optimizer.step()


def by_input_out_of_phase(rank):
    """Rank 1's worker is as fast as the other's, but its batches are ready at another time."""
    _train(loading=lambda index: (0.12 * rank - time.monotonic()) % 0.25)


def by_the_slower_worker(rank):
    _train(loading=lambda index: 0.25 + 0.1 * (rank == 1))
