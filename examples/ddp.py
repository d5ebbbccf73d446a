"""Plain DDP, with no rankwatch code: rankwatch run -- torchrun --nproc-per-node 2 examples/ddp.py"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = DistributedDataParallel(torch.nn.Linear(32, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(50):
    optimizer.zero_grad()
    model(torch.randn(16, 32, device=device)).square().mean().backward()
    optimizer.step()

dist.destroy_process_group()
