"""How long `rankwatch analyze` takes over a large log, and how much memory."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "tests" / "data" / "logs" / "mismatch.log"
MEGABYTES = (10, 1_000)
# What fills a long job's log: its own lines, progress bars, and NCCL_DEBUG=INFO.
FILLER = (
    "[rank{rank}]: 2026-12-27 06:20:{rank:02} INFO Rank {rank} step {n} loss 2.{n} lr 3.0e-4 tokens/s 41{n}\n"
    "Epoch 3:  42%|████▏     | {n}/500150 [6:28:43<94:39:17,  1.37it/s, loss=2.6]\r"
    "node-a:45{rank}:46{rank} [{rank}] NCCL INFO AllReduce: opCount {n:x} sendbuff 0x7f19{n:x} count 8 op 0\n"
)


def measure(megabytes: int) -> str:
    block = "".join(FILLER.format(rank=n % 4, n=n) for n in range(5_000)).encode()[:1_000_000]
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        file.writelines([*[block] * megabytes, SAMPLE.read_bytes()])
        file.flush()
        command = [sys.executable, "-m", "rankwatch.cli", "analyze", "--json", file.name]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read() if process.stdout else b""
            _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    if json.loads(output)["incidents"][0]["culprits"] != [2]:
        raise SystemExit("the verdict is wrong")
    cpu = usage.ru_utime + usage.ru_stime
    return f"| {megabytes:,} MB | {seconds:.1f} s | {cpu:.1f} s | {usage.ru_maxrss / 1024:.0f} MiB |"


if __name__ == "__main__":
    print("| Log | Time | CPU | Peak memory |\n|---|---|---|---|")
    for size in MEGABYTES:
        print(measure(size), flush=True)
