"""Whether memory, series and disk level off: `python benchmarks/soak.py [--tap python] [--events N]`.

One real trainer runs throughout, and one call in ten has sizes that it has never had. Short jobs come and go
beside it, each with a new name and an incident.
"""

from __future__ import annotations

import argparse
import time

import psutil
import simulated_relay
from contest import NATIVE, PYTHON, entered
from harness import print_table, running_sidecar, scrape
from simulated_relay import packed

from rankwatch.client import Client

READINGS = 10
COLUMNS = ("Trainer, MB", "Relay, MB", "Sidecar, MB", "Series", "Disk, MB")
# From the highest of the readings before the last two, to the highest of those two.
MAX_GROWTH = 1.05


def _short_job(client: Client, name: str) -> None:
    ranks = simulated_relay.join(client.socket, name, "gloo")
    for relay, script in ranks:
        now = time.monotonic_ns()
        relay.send(packed(script.operations(50, now - 1_000_000, now)))
    simulated_relay.finish(ranks, culprit=3)


def _reading(processes: list[psutil.Process], client: Client) -> list[float]:
    series = sum(not line.startswith("#") for line in scrape(client.sidecar().http).splitlines())
    disk = sum(path.stat().st_size for path in client.socket.parent.iterdir() if path.is_file())
    return [*(process.memory_info().rss / 1e6 for process in processes), series, disk / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tap", choices=["native", "python"], default="native")
    parser.add_argument("--events", type=int, default=20_000_000, help="of the real trainer")
    parser.add_argument("--jobs", type=int, default=1_500, help="past the 1,000 incidents that are kept")
    plan = parser.parse_args()
    name, jobs, readings = NATIVE if plan.tap == "native" else PYTHON, plan.jobs // READINGS, []
    calls = plan.events // 2 // READINGS // jobs + 1
    with running_sidecar() as (sidecar, client), entered([name], 1, client.socket) as (trainers,):
        trainers.keep_to_one_core()
        for reading in range(READINGS):
            for job in range(jobs):
                trainers.run("gloo", calls - calls // 10)
                trainers.run("new_sizes", calls // 10)
                _short_job(client, f"short-{reading}-{job}")
            readings.append(
                _reading([psutil.Process(trainers.ranks[0].pid), trainers.relay(), sidecar], client)
            )
        (job,) = (each for each in client.jobs() if each.name == trainers.job)
        print(f"\n{job.ranks[0].dropped_events:,} of the trainer's events were dropped.")
    rows = [
        [
            f"{2 * calls * jobs * number / 1e6:.1f} million",
            f"{jobs * number:,}",
            *(f"{each:,.1f}".removesuffix(".0") for each in values),
        ]
        for number, values in enumerate(readings, 1)
    ]
    print_table(f"Soak, {plan.tap} tap", ["Events", "Short jobs", *COLUMNS], rows)
    columns = dict(zip(COLUMNS, zip(*readings, strict=True), strict=True))
    if growing := [
        name for name, values in columns.items() if max(values[-2:]) > MAX_GROWTH * max(values[:-2])
    ]:
        raise SystemExit(f"still growing: {'; '.join(growing)}")


if __name__ == "__main__":
    main()
