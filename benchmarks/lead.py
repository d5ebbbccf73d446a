"""Drives one real lead over gRPC on loopback with simulated hosts: `python benchmarks/lead.py [RANKS...]`."""

from __future__ import annotations

import argparse
import asyncio
import gc
import logging
import resource
import time
from dataclasses import dataclass

import psutil
from harness import peak_bytes, running_sidecar
from simulated_host import RANKS_PER_HOST, Plan, SimulatedHost

from rankwatch.client import Client

STALL_AFTER = 10.0
STEADY_SECONDS = 15.0
GIVE_UP_SECONDS = 30.0


@dataclass(frozen=True)
class Result:
    ranks: int
    late_by: float  # the verdict, after the stall threshold
    steady_cores: float
    fault_cores: float
    peak_mib: float
    bytes_per_host_second: float


async def measure(ranks: int, lead: psutil.Process, client: Client) -> Result:
    count, began = ranks // RANKS_PER_HOST, time.monotonic()
    steady_from = began + 5 + count / 100  # time to make the hosts and to connect them
    fault_at = steady_from + STEADY_SECONDS
    plan = Plan(count, min(16, max(count // 4, 1)), ranks * 5 // 8 + 3, STALL_AFTER, began, fault_at)
    hosts, address = [SimulatedHost(plan, index) for index in range(count)], client.sidecar().peer_address
    tasks = [asyncio.create_task(host.report(address)) for host in hosts]

    async def sample_at(when: float) -> tuple[float, int]:
        await asyncio.sleep(when - time.monotonic())
        return sum(lead.cpu_times()[:2]), sum(host.bytes_sent for host in hosts)

    (cpu_0, bytes_0), (cpu_1, bytes_1) = await sample_at(steady_from), await sample_at(fault_at)
    (job,) = await asyncio.to_thread(client.jobs)
    if job.watched_ranks != ranks:
        raise SystemExit(f"the lead hears only {job.watched_ranks} of {ranks} ranks")
    while not (incidents := await asyncio.to_thread(client.incidents)):
        if time.monotonic() > fault_at + GIVE_UP_SECONDS:
            raise SystemExit(f"no verdict at {ranks} ranks")
        await asyncio.sleep(0.05)
    named_at = time.monotonic()
    if [(each.kind, list(each.culprits), len(each.waiting)) for each in incidents] != [
        ("absent", [plan.culprit], ranks - 1)
    ]:
        raise SystemExit(f"a wrong verdict at {ranks} ranks: {incidents[0].kind}: {incidents[0].summary}")
    cpu_2, _ = await sample_at(named_at + 10)
    if not all(host.has_verdict for host in hosts) or len(await asyncio.to_thread(client.incidents)) != 1:
        raise SystemExit(
            f"the verdict did not reach every host, or did not stay the only one, at {ranks} ranks"
        )
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return Result(
        ranks,
        named_at - fault_at - STALL_AFTER,
        (cpu_1 - cpu_0) / STEADY_SECONDS,
        (cpu_2 - cpu_1) / (named_at + 10 - fault_at),
        peak_bytes(lead) / 2**20,
        (bytes_1 - bytes_0) / STEADY_SECONDS / count,
    )


def main() -> None:
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # a failure would be told once for each host
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ranks", nargs="*", type=int, default=[128, 2_048, 16_384], help="powers of two from 32"
    )
    gc.disable()  # a collection among 2,048 simulated hosts would silence them all for seconds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Ranks | Verdict after the threshold | CPU, steady | CPU, in the stall | Memory | From a host |")
    print("|---|---|---|---|---|---|")
    for ranks in parser.parse_args().ranks:
        with running_sidecar("--peer-listen=127.0.0.1:0") as (lead, client):
            each = asyncio.run(measure(ranks, lead, client))
        print(
            f"| {ranks:,} | {each.late_by:.1f} s | {each.steady_cores:.2f} cores"
            f" | {each.fault_cores:.2f} cores | {each.peak_mib:.0f} MiB"
            f" | {each.bytes_per_host_second / 1000:.1f} kB/s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
