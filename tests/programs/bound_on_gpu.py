"""DDP jobs on NCCL in which rank 1 is slow. The hosts wait for their GPUs in each step."""

import kit
import torch
import torch.distributed as dist
from bound import Slow
from device_events import _ddp_step
from gpu import on_gpu
from torch.utils.data import DataLoader


def _train(loading, computing):
    step = _ddp_step(computing)
    for _ in DataLoader(Slow(lambda index: loading)):
        step()
        torch.cuda.synchronize()
        stop = torch.tensor([float(kit.allowed("end"))])
        dist.all_reduce(stop)
        if stop:
            return


@on_gpu(with_gloo=True)
def by_input(rank):
    _train(0.15 if rank == 1 else 0.01, 0.03)


@on_gpu(with_gloo=True)
def by_compute(rank):
    _train(0.01, 0.15 if rank == 1 else 0.03)
