"""A training script as users write them, in which rank 1 falls asleep."""

import os
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
if torch.cuda.device_count() < 2:
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(rank % torch.cuda.device_count())
model = torch.nn.Linear(16, 16).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dist.init_process_group(backend="nccl")
model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(10):
    if (rank, step) == (1, 5):
        time.sleep(600)  # asleep
    model(torch.ones(2, 16).cuda()).sum().backward()
    optimizer.step()
