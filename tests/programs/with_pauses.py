"""A torchrun job with pauses of known length and one restart. Rank 0 logs when each part began and ended."""

import contextlib
import gc
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rankwatch.hooks import expected

FOLDER, RANK = Path(os.environ["JOB_FOLDER"]), int(os.environ["RANK"])
# Hosts can differ on TORCHELASTIC_RESTART_COUNT: an agent counts only the failures of its own workers.
IS_RESTART = (FOLDER / "checkpoint").exists()


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(3)
        return super().write_data(plan, planner)


@contextlib.contextmanager
def part(name):
    began = time.time()
    yield
    if RANK == 0:
        with (FOLDER / "parts").open("a") as log:
            print(json.dumps([name, began, time.time()]), file=log)


def train(steps):
    with part("training"):
        for _ in range(steps):
            time.sleep(0.1)
            model(torch.ones(4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()


def wait_for_rank_1(seconds):
    time.sleep(seconds if RANK == 1 else 0)
    dist.all_reduce(torch.ones(1))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizers = [torch.optim.SGD([each], lr=0.01) for each in model.parameters()]
gc.freeze()  # or the failed rank takes so long to exit that the other waits for it
train(40)
if IS_RESTART:
    with part("expected_waits"):
        if RANK == 0:
            with expected("evaluation", up_to="1m"):
                time.sleep(4)
        dist.barrier()
    train(10)
    with part("hangs"):
        wait_for_rank_1(5)
else:
    with part("checkpoints"):
        dcp.save(model.state_dict(), storage_writer=SlowWriter(FOLDER / "checkpoint"))
    for _ in range(3):
        train(5)
        with part("waits"):
            wait_for_rank_1(1.2)
train(15)
if not IS_RESTART and RANK == 1:
    raise RuntimeError("the first attempt ends here")
dist.barrier()
dist.destroy_process_group()
