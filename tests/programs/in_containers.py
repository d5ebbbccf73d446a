"""Jobs that train until the test allows their fault."""

import ctypes
import resource

import kit
import torch
import torch.distributed as dist


def trains(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kit.train_until("fault")


def crashes(rank):
    trains(rank)
    kit.line_up("trained")
    if rank == 1:
        ctypes.string_at(0)
    kit.all_reduce()


def sends_too_much(rank):
    trains(rank)
    dist.all_reduce(torch.ones(6_000 if rank == 1 else 6))
