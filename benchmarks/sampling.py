"""What one turn of sampling for input costs a relay: `python benchmarks/sampling.py`."""

from __future__ import annotations

import subprocess
import sys
from collections import Counter

from harness import print_table, with_spread

from rankwatch.client.relay.input_sampler import Recorder, cpu_seconds, sampled_times

TURNS = 10
_TRAINER = """
import sys, time, torch

def layer(depth):
    layer(depth - 1) if depth else time.sleep(0.03)

print(flush=True)
for batch in torch.utils.data.DataLoader(range(10**9), collate_fn=lambda _: time.sleep(0.01)):
    layer(int(sys.argv[1]))
"""


def _turns(depth: int) -> list[str]:
    with subprocess.Popen([sys.executable, "-c", _TRAINER, str(depth)], stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout
            trainer.stdout.readline()
            costs, seen = [], Counter[bool]()
            for _ in range(TURNS):
                before = cpu_seconds()
                for each in sampled_times(Recorder(trainer.pid).record(), Counter()):
                    seen[each.awaits_input] += each.until_ns - each.since_ns
                costs.append(1e3 * (cpu_seconds() - before))
        finally:
            trainer.kill()
    return [str(depth), with_spread(costs, 0), f"{seen[True] / seen.total():.0%}"]


if __name__ == "__main__":
    header = ["Frames", "CPU for a turn, ms", "Input, of a true 25%"]
    print_table("Sampling for input", header, [_turns(depth) for depth in (10, 100)])
