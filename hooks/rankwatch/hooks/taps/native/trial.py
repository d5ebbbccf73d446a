"""Tries a new build in a process of its own, so that one that crashes or misreads never meets a trainer."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from rankwatch.hooks.ring.relay_process import make_ring
from rankwatch.hooks.taps.native.tap import NativeTap, load
from rankwatch.proto import ring as layout

_ROUNDS = 3
# Each differs from the first in one respect. Lines of this file would not count as call sites.
_CALLS = compile(
    "for elements, op in ((1, dist.ReduceOp.SUM), (2, dist.ReduceOp.SUM), (1, dist.ReduceOp.MAX)):\n"
    "    dist.all_reduce(torch.ones(elements), op)\n"
    "dist.all_reduce(torch.ones(1), dist.ReduceOp.SUM)",
    "train.py",
    "exec",
)


def _fail(error: Exception) -> None:
    raise error


def try_out(library: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{library}.store", rank=0, world_size=1)
    tap = NativeTap(_fail, load(library))
    tap.attach()
    ring, _ = make_ring()
    run = tap.run = tap._new_run(ring, timing_period=None)
    for _ in range(_ROUNDS):
        exec(_CALLS, {"dist": dist, "torch": torch})
    run.release()
    tap.detach()
    dist.destroy_process_group()

    events = ring.read_events(0, layout.EVENT_CAPACITY).columns()
    pairs = list(zip(events["kinds"], events["references"], strict=True))
    signatures = [reference for kind, reference in pairs if kind == layout.START]
    ends = sum(kind == layout.END for kind, _ in pairs)
    if (signatures, ends, run.calls_taught) != ([2, 3, 4, 6] * _ROUNDS, 4 * _ROUNDS, 3):
        sys.exit(f"it recorded {signatures} with {ends} ends, and was taught {run.calls_taught} calls")
    _path, (_, taught), (_, resized), *_ = ring.definitions.read(0)[0]
    if resized != taught | {"id": 3, "elements": 2}:
        sys.exit(f"it defined {resized} after {taught}")


if __name__ == "__main__":
    try_out(Path(sys.argv[1]))
