"""The demo's training script: `demo_job.py CASE FOLDER`, under torchrun. It knows nothing of rankwatch."""

from __future__ import annotations

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch

STEPS = 40
FAULTY_STEP = 20
FAULTY_RANK = 2
# The job gives up by itself if nothing ends it.
TIMEOUT = timedelta(seconds=60)

dist = torch.distributed


def read_batch(stuck: bool) -> torch.Tensor:
    time.sleep(2 * TIMEOUT.total_seconds() if stuck else 0.02)
    return torch.randn(16, 64)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def save_best(step: int) -> None:
    dist.broadcast(torch.tensor([step]), src=0)


def average_metrics(loss: torch.Tensor, groups: list[torch.distributed.ProcessGroup]) -> None:
    for group in groups:
        dist.all_reduce(loss, group=group)


def line_up(folder: Path) -> None:
    """On a small machine, the slowest import would look like an absent rank."""
    (folder / f"ready.{os.environ['RANK']}").touch()
    while len(list(folder.glob("ready.*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)


def main(case: str, folder: Path) -> None:
    layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    line_up(folder)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    groups = [dist.new_group(timeout=TIMEOUT, group_desc=name) for name in ("losses", "logging")]
    model = torch.nn.parallel.DistributedDataParallel(layers)
    for step in range(STEPS):
        fault = case if (step, dist.get_rank()) == (FAULTY_STEP, FAULTY_RANK) else ""
        if fault == "mismatch":
            save_best(step)
        loss = train_step(model, optimizer, read_batch(stuck=fault == "absent"))
        if fault == "exited":
            raise FloatingPointError("loss is NaN")
        average_metrics(loss, groups[::-1] if fault == "deadlock" else groups)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
