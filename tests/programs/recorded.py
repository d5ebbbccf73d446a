"""A job that does what the test tells it, and keeps its own record. Rank 1 is the one at fault."""

import datetime
import os
import time

import kit
import torch
import torch.distributed as dist

STEP_SECONDS, DELAY = 0.05, 0.025


@kit.initialises_itself
def steps(rank):
    """Rank 1 is late in each step with LATE set. It hangs at `hang-N`, until `go-N`."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 600))))
    weight = torch.zeros(1, requires_grad=True)
    optimizer, record = torch.optim.SGD([weight], lr=0.1), {"waits": 0.0, "hangs": []}
    stop = torch.zeros(1)
    for _ in range(int(os.environ.get("BURST", 0))):
        dist.all_reduce(stop)
    while not stop:
        time.sleep(STEP_SECONDS)
        began, hang = time.monotonic(), len(record["hangs"])
        if rank == 1 and kit.allowed(f"hang-{hang}"):
            kit.pause(f"go-{hang}")
            record["hangs"].append(time.monotonic() - began)
        elif rank == 1 and "LATE" in os.environ:
            time.sleep(DELAY)
            record["waits"] += time.monotonic() - began
        stop = torch.tensor([float(kit.allowed("end"))])
        dist.all_reduce(stop)
        optimizer.step()
    kit.report(record)


def all_sleep(rank):
    kit.warm_up()
    kit.hang()
