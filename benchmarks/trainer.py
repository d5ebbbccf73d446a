"""One rank of one contestant. It runs the rounds that it is told to on standard input, and times each."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Step = Callable[[], object]

_OPS_CALLED = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "_allgather_base_",
    "_reduce_scatter_base_",
)
_kept: list[object] = []


def add_empty_kernels() -> None:
    """The least that any Python tap must do."""
    keys_after = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    library = torch.library.Library("c10d", "IMPL")
    _kept.append(library)

    def kernel_of(redispatch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda keys, *args, **kwargs: redispatch(keys & keys_after, *args, **kwargs)

    for name in _OPS_CALLED:
        kernel = kernel_of(getattr(torch.ops.c10d, name).default.redispatch)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def gloo() -> Step:
    tensor = torch.ones(8)
    return lambda: dist.all_reduce(tensor)


def unwaited() -> Step:
    """As DDP's reducer does, it leaves the end for the hooks to find."""
    tensor = torch.ones(8)
    return lambda: dist.all_reduce(tensor, async_op=True)


def new_sizes() -> Step:
    """No two calls pass the same sizes, as in a mixture of experts."""
    tensor, numbers = torch.ones(512), itertools.count()

    def step() -> None:
        number = next(numbers)
        parts = [tensor[: 1 + (number >> shift) % 512] for shift in (0, 9, 18)]
        dist.group.WORLD.allreduce_coalesced(parts).wait()

    return step


def nccl() -> Step:
    """torch's own backend, on a GPU or over the fake one."""
    group, tensor = dist.new_group(backend="nccl"), torch.empty(8, device="cuda")
    return lambda: dist.all_reduce(tensor, group=group)


def training(sharded: bool) -> Step:
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True) for _ in range(8)]
    model: torch.nn.Module = torch.nn.Sequential(*layers)
    if sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.125)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(4, 32, 64)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def faulty(rank_1: Step) -> Step:
    def step() -> None:
        with contextlib.suppress(RuntimeError):
            (rank_1 if dist.get_rank() == 1 else gloo())()

    return step


WORKLOADS: dict[str, Callable[[], Step]] = {
    "gloo": gloo,
    "unwaited": unwaited,
    "new_sizes": new_sizes,
    "nccl": nccl,
    "mismatch": lambda: faulty(lambda: dist.all_reduce(torch.ones(8, dtype=torch.int32))),
    "exited": lambda: faulty(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "absent": lambda: faulty(lambda: None),
    "ddp": functools.partial(training, sharded=False),
    "fsdp2": functools.partial(training, sharded=True),
}


def run_round(step: Step, calls: int, rate: float) -> dict[str, float]:
    """Seconds for each call. A rate of 0 is flat out."""
    began = time.monotonic(), time.thread_time(), time.process_time()
    for call in range(calls):
        step()
        if rate:
            time.sleep(max(began[0] + (call + 1) / rate - time.monotonic(), 0))
    ended = time.monotonic(), time.thread_time(), time.process_time()
    return {
        clock: (end - start) / calls
        for clock, start, end in zip(("wall", "thread", "process"), began, ended, strict=True)
    }


def main() -> None:
    if os.environ.get("EMPTY_KERNELS"):
        add_empty_kernels()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{os.environ['MEETING']}", rank=rank, world_size=size)
    step_of = functools.cache(lambda workload: WORKLOADS[workload]())
    for line in sys.stdin:
        workload, calls, rate = json.loads(line)
        print(json.dumps(run_round(step_of(workload), calls, rate)), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
