"""Where a call's time goes with the Python tap, by py-spy: `python benchmarks/python_tap.py`."""

from __future__ import annotations

import linecache
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from contest import PYTHON, entered
from harness import print_table, running_sidecar

SECONDS = 20
TORCH = "torch: the call itself, and its way into a Python kernel and out"
# By the innermost frame's function, or else its file.
PARTS = {
    "boxed_reduce_op": "Reading the reduce op, which torch offers only as a TorchScript method",
    "origins.py": "The call site and the thread",
    "calls.py": "Sizes and types",
    "recorder.py": "Writing two events",
    "ring.py": "Writing two events",
    "run.py": "Unboxing the group and the Work; finding the lane and the signature",
    "groups.py": "Unboxing the group and the Work; finding the lane and the signature",
}
THE_REST = "Following the Work to its end"


def part_of(stack: str) -> str:
    frames = re.findall(r"([\w.<>]+) \(([^;]*/rankwatch/[^;]*):(\d+)\)", stack)
    if not frames:
        return TORCH
    function, file, line = frames[-1]
    if re.search(r"redispatch\(|native_wait\(", linecache.getline(file, int(line))):
        return TORCH
    return PARTS.get(function) or PARTS.get(Path(file).name, THE_REST)


def main() -> None:
    with running_sidecar() as (_, client), entered([PYTHON], 1, client.socket) as (trainers,):
        trainers.keep_to_one_core()
        trainers.run("gloo", 1_000)
        output = client.socket.with_name("profile")
        # Not with --nonblocking, which loses most samples but those of a thread that is waiting.
        command = [str(Path(sys.executable).with_name("py-spy")), "record", "--idle", "--full-filenames"]
        command += [f"--pid={trainers.ranks[0].pid}", f"--duration={SECONDS}", "--rate=200", "--format=raw"]
        with subprocess.Popen([*command, f"--output={output}"], stdout=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                trainers.run("gloo", 10_000)
        samples: Counter[str] = Counter()
        for line in output.read_text().splitlines():
            stack, _, count = line.rpartition(" ")
            if "run_round" in stack:
                samples[part_of(stack)] += int(count)
    rows = [[part, f"{count / samples.total():.0%}"] for part, count in samples.most_common()]
    print_table("The calling thread's time in an all_reduce on Gloo", ["Part", "Share"], rows)


if __name__ == "__main__":
    main()
