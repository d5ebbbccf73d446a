"""Jobs in which time is lost. Where one rank is slow, it is rank 1."""

import time

import kit
import torch
import torch.distributed as dist

DELAY = 0.03


def _steps(communicate, is_slow, seconds=0.05):
    """Reports the steps made, and the delay as it was measured, at `end`."""
    step = slept = 0
    stop = torch.zeros(1)
    while not stop:
        time.sleep(seconds)
        if is_slow(step) and not kit.allowed("recovery"):
            began = time.monotonic()
            time.sleep(DELAY)
            slept += time.monotonic() - began
        stop = communicate(torch.tensor([float(kit.allowed("end"))]))
        step += 1
        if step == 100:
            kit.reach("hundred")
    kit.report({"steps": step, "delay": slept})


def _all_reduce(value, group=None):
    dist.all_reduce(value, group=group)
    return value


def one_slow_rank(rank):
    _steps(_all_reduce, lambda step: rank == 1)


def takes_turns(rank):
    _steps(_all_reduce, lambda step: step % kit.SIZE == rank)


def spreads(rank):
    tensor_group, data_group = kit.own_group([0, 1], [2, 3]), kit.own_group([0, 2], [1, 3])
    _steps(lambda value: _all_reduce(_all_reduce(value, tensor_group), data_group), lambda step: rank == 1)


def ddp_buckets(rank):
    layers = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)])
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def train(value):
        model(torch.ones(64)).sum().backward()
        optimizer.step()
        return _all_reduce(value)

    _steps(train, lambda step: rank == 1)
