"""`rankwatch analyze` beside merely unpickling, and torchfrtrace, on the same synthetic dumps.

Usage: dumps.py [RANKS...]. 4,096 ranks take 1.7 GB in the temporary folder.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

ENTRIES = 2_000
ABSENT = 5
RANKS_PER_HOST = 8
# torchfrtrace holds every entry in memory.
MOST_RANKS_FOR_TORCHFRTRACE = 128
UNPICKLE = """
import pathlib, pickle, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    pickle.loads(path.read_bytes())
"""
_STACK = [{"name": f"layer_{n}", "filename": f"/job/model_{n}.py", "line": n + 1} for n in range(20)]
_GROUPS = (("@all@", "default_pg"), ("@host", "tensor"), ("@peer", "data"))


def entries(count: int) -> list[dict[str, Any]]:
    """Mostly on the host's group. The last of `ENTRIES` is an unfinished all-reduce of all ranks."""
    made, sequences = [], [5_000, 5_000, 5_000]
    for index in range(count):
        group = 0 if index % 50 == 49 else 2 if index % 5 == 4 else 1
        sequences[group] += 1
        is_done = index < ENTRIES - 1
        made.append(
            {
                "record_id": 15_000 + index,
                "pg_id": group,
                "process_group": ("0", "default_pg") if group == 0 else _GROUPS[group],
                "collective_seq_id": sequences[group],
                "p2p_seq_id": 0,
                "op_id": sequences[group],
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": 1_800_000_000 * 10**9 + index * 10**6,
                "input_sizes": [[4096, 1 + index % 7, 512]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[4096, 1 + index % 7, 512]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if is_done else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": is_done,
                "timeout_ms": 600_000,
                "is_p2p": False,
                "thread_name": "python3",
                "thread_id": "1",
                "frames": _STACK[index % 7 :],
            }
        )
    return made


def write_dumps(folder: Path, size: int) -> None:
    usual, absent = entries(ENTRIES), entries(ENTRIES - 1)
    for rank in range(size):
        host, place = divmod(rank, RANKS_PER_HOST)
        names = "0", str(10_000 + host), str(20_000 + place)
        first = host * RANKS_PER_HOST
        members = range(size), range(first, first + RANKS_PER_HOST), range(place, size, RANKS_PER_HOST)
        config = {
            name: {"name": name, "desc": description, "ranks": str(list(ranks))}
            for name, (_, description), ranks in zip(names, _GROUPS, members, strict=True)
        }
        document = {"version": "2.10", "pg_config": config, "entries": absent if rank == ABSENT else usual}
        data = pickle.dumps(document, 2).replace(b"@host", names[1].encode())
        (folder / f"trace_{rank}").write_bytes(data.replace(b"@peer", names[2].encode()))


def measure(name: str, size: int, command: list[str]) -> str:
    """Prints a row. Memory is the peak of the resident sizes of the process and its workers, summed."""
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.05)
        wall, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        failure = f" exit code {process.returncode}" if process.returncode else ""
        print(f"| {size:,} | {name} | {wall:.1f} s | {cpu:.1f} s | {peak >> 20:,} MiB |{failure}", flush=True)
        output.seek(0)
        return output.read()


def main() -> None:
    programs = Path(sys.executable).parent
    print("| Ranks | Program | Wall | CPU | Memory |\n|---|---|---|---|---|")
    for size in map(int, sys.argv[1:] or (128, 4_096)):
        with tempfile.TemporaryDirectory() as folder:
            write_dumps(Path(folder), size)
            measure("Unpickling alone", size, [sys.executable, "-c", UNPICKLE, folder])
            said = measure("rankwatch", size, [str(programs / "rankwatch"), "analyze", folder, "--json"])
            if [incident["culprits"] for incident in json.loads(said)["incidents"]] != [[ABSENT]]:
                sys.exit(f"rankwatch did not name rank {ABSENT}")
            if size <= MOST_RANKS_FOR_TORCHFRTRACE:
                measure("torchfrtrace", size, [str(programs / "torchfrtrace"), folder, "-p", "trace_"])


if __name__ == "__main__":
    main()
