"""Waits that are no fault, and hangs that look like work."""

import contextlib
import hashlib
import queue
import sys
import threading
import time
import types

import torch
import torch.distributed as dist
from kit import all_reduce, allowed, hang, pause, warm_up


def tokenise():
    while not allowed("tokenised"):
        for word in range(20_000):
            hashlib.sha256(bytes(word % 100))


def rank_0_works(rank):
    warm_up()
    if rank == 0:
        tokenise()
    all_reduce(3)


def rank_1_spins(rank):
    warm_up()
    never = threading.Event()
    while rank == 1 and not never.is_set():
        pass
    all_reduce()


def rank_1_sleeps_beside_a_busy_thread(rank):
    warm_up()
    if rank == 1:
        threading.Thread(target=tokenise, daemon=True).start()
        hang()
    all_reduce()


def trainer_hangs_in_its_first_rollout(rank):
    sys.modules["vllm"] = types.ModuleType("vllm")
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    warm_up()
    if rank == 0:
        threading.Event().wait()
    dist.broadcast(torch.zeros(1), src=0)


def serves(rank):
    """The second request hangs on rank 1."""
    sys.modules["vllm"], inbox = types.ModuleType("vllm"), queue.Queue()
    warm_up()
    threading.Thread(target=lambda: (inbox.put(1), pause("request"), inbox.put(2)), daemon=True).start()
    with contextlib.suppress(RuntimeError):
        while True:
            request = torch.tensor([inbox.get() if rank == 0 else 0])
            dist.broadcast(request, src=0)
            time.sleep(600 if (rank, int(request)) == (1, 2) else 0)
            all_reduce()
