"""FSDP2, watched from within. With a sidecar running: torchrun --nproc-per-node 2 examples/fsdp2.py"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rankwatch.hooks import install

install()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    model(torch.randn(16, 32, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
