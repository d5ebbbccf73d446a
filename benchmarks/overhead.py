"""What each monitor adds to a trainer: `python benchmarks/overhead.py [calls] [paced] [steps] [nccl]`.

`nccl` needs a CUDA build of torch.
"""

from __future__ import annotations

import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from contest import (
    CONTESTANTS,
    DETAIL,
    EMPTY,
    NATIVE,
    NONE,
    PYTHON,
    RECORDER,
    Round,
    TrainerDied,
    Trainers,
    added,
    entered,
    take_turns,
)
from harness import print_table, running_sidecar, with_spread

RATE = 1_000
WORKLOADS = {
    "gloo": "Gloo",
    "unwaited": "Gloo, not waited for",
    "nccl": "NCCL",
    "new_sizes": "Gloo, new sizes",
}

Results = dict[str, list[Round]]


def _per_call(contestants: list[Trainers], workloads: list[str], *plan: int) -> dict[str, Results]:
    rounds, calls, rate = plan
    return {workload: take_turns(contestants, rounds, workload, calls, rate) for workload in workloads}


def _print_added(title: str, results: dict[str, Results], clocks: list[str]) -> None:
    columns = [(workload, clock) for workload in results for clock in clocks]

    def cell(name: str, workload: str, clock: str) -> str:
        if name == NONE:
            return f"takes {statistics.median(each[clock] for each in results[workload][NONE]) * 1e6:.1f}"
        return with_spread(added(results[workload], name, clock)) if name in results[workload] else ""

    header = ["", *(f"{WORKLOADS[workload]}, {clock}" for workload, clock in columns)]
    print_table(title, header, [[name, *(cell(name, *column) for column in columns)] for name in CONTESTANTS])


def flat_out(contestants: list[Trainers]) -> None:
    results = _per_call(contestants, ["gloo", "new_sizes"], 300, 200, 0)
    _print_added("Microseconds of CPU added to an all_reduce, flat out", results, ["thread", "process"])
    cost = {name: statistics.median(added(results["gloo"], name, "thread")) for name in CONTESTANTS}
    print("\nOn Gloo's calling thread:")
    for ours, theirs in ((NATIVE, RECORDER), (PYTHON, EMPTY)):
        print(f"- {ours} / {theirs} = {cost[ours] / cost[theirs]:.2f}")


def paced(contestants: list[Trainers]) -> None:
    results = _per_call(contestants, ["gloo", "unwaited"], 120, 100, RATE)
    title = f"Microseconds of CPU added to an all_reduce at {RATE:,} a second, where 10 is 1% of a core"
    _print_added(title, results, ["process"])


def on_nccl(socket: Path) -> None:
    builder = Path(__file__).parents[1] / "tests/fakegpu/build.py"
    variables = subprocess.run(
        [sys.executable, builder], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    fake_gpu = dict(each.split("=", 1) for each in shlex.split(variables))
    with entered(list(CONTESTANTS), 1, socket, FAKE_NCCL_DIR=str(socket.parent), **fake_gpu) as contestants:
        for each in contestants:
            each.keep_to_one_core()
        title = "Microseconds of CPU added to an all_reduce over the fake GPU"
        _print_added(
            f"{title}, flat out", _per_call(contestants, ["nccl"], 300, 200, 0), ["thread", "process"]
        )
        _print_added(
            f"{title}, at {RATE:,} a second", _per_call(contestants, ["nccl"], 120, 100, RATE), ["process"]
        )


def _can_train(trainers: Trainers, workload: str) -> bool:
    try:
        trainers.run(workload, 1)
    except TrainerDied:
        if trainers.name != DETAIL:  # which crashes DDP's constructor in some builds of torch
            raise
        return False
    return True


def _step_times(workload: str, socket: Path) -> dict[str, str]:
    with entered(list(CONTESTANTS), 2, socket) as contestants:
        results = take_turns([each for each in contestants if _can_train(each, workload)], 60, workload, 2)
    return {name: with_spread([1e3 * each["wall"] for each in times]) for name, times in results.items()}


def steps(socket: Path) -> None:
    columns = [_step_times(workload, socket) for workload in ("ddp", "fsdp2")]
    rows = [[name, *(column.get(name, "crashes") for column in columns)] for name in CONTESTANTS]
    print_table("Milliseconds for a training step on two ranks", ["", "DDP", "FSDP2"], rows)


def main() -> None:
    parts = sys.argv[1:] or ["calls", "paced", "steps"]
    subprocess.run(
        [sys.executable, "-m", "rankwatch.cli", "build-tap"], check=True, stdout=subprocess.DEVNULL
    )
    with running_sidecar("--stall-after=1h") as (_, client):
        if {"calls", "paced"} & set(parts):
            with entered(list(CONTESTANTS), 1, client.socket) as contestants:
                for each in contestants:
                    each.keep_to_one_core()
                if "calls" in parts:
                    flat_out(contestants)
                if "paced" in parts:
                    paced(contestants)
        if "steps" in parts:
            steps(client.socket)
        if "nccl" in parts:
            on_nccl(client.socket)
        watched = [job for job in client.jobs() if all(rank.operations for rank in job.ranks)]
        if len(watched) < 2 or client.incidents():
            raise SystemExit("rankwatch did not watch its trainers, or found fault with them")


if __name__ == "__main__":
    main()
