"""Hugging Face Accelerate: rankwatch run -- accelerate launch --multi_gpu examples/with_accelerate.py

Without GPUs: ACCELERATE_USE_CPU=1 rankwatch run -- torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(32, 1)
model, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01),
    torch.utils.data.DataLoader(torch.ones(640, 32), batch_size=16),
)
for batch in batches:
    optimizer.zero_grad()
    accelerator.backward(model(batch).square().mean())
    optimizer.step()

accelerator.end_training()
