"""Drives one real lead over gRPC on loopback with simulated hosts: `python benchmarks/lead.py [RANKS...]`.

The lead is a dedicated one, so it uses mutual TLS, with a certificate that `openssl` makes.
Fails on a wrong verdict, and where a target is missed.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import logging
import multiprocessing
import resource
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import psutil
from harness import cpu_seconds, peak_bytes, print_table, running_sidecar
from simulated_host import RANKS_PER_HOST, Plan, SimulatedHost

from rankwatch.client import Client
from rankwatch.common.limits import MAX_RANKS_UNSCREENED

STALL_AFTER = 10.0
GIVE_UP_SECONDS = 90.0
# More hosts than this share connections, since one core cannot also drive one for each.
MAX_CONNECTIONS = 2_048
SHARED_CONNECTIONS = 64
TARGETS = {"absent": 3.0, "cores": 1.0, "mib": 1_024.0}
SCREENED_TARGETS = {"absent": 5.0, "mismatch": 30.0, "cores": 1.0, "mib": 2_048.0, "pause": 1.0}


@dataclass(frozen=True)
class Result:
    seconds: float  # to the verdict: from a mismatch, or from the stall threshold
    steady_cores: float
    fault_cores: float
    peak_mib: float
    longest_pause: float
    bytes_per_host_second: float


@dataclass(frozen=True)
class Lead:
    process: psutil.Process
    client: Client
    credentials: grpc.ChannelCredentials

    def channels(self, count: int) -> list[grpc.aio.Channel]:
        """Each has a connection of its own."""
        address = self.client.sidecar().peer_address
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        return [grpc.aio.secure_channel(address, self.credentials, options) for _ in range(count)]


@contextlib.contextmanager
def running_lead() -> Iterator[Lead]:
    """One self-signed certificate is the lead's, the hosts' and their authority."""
    with tempfile.TemporaryDirectory(prefix="rw-") as folder:
        cert, key = Path(folder, "tls.crt"), Path(folder, "tls.key")
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-nodes", "-days", "1", "-subj", "/CN=lead", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        credentials = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
        tls = "--peer-tls=mutual", f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-ca={cert}"
        with running_sidecar("--peer-listen=127.0.0.1:0", *tls) as (process, client):
            yield Lead(process, client, credentials)


def _probe(address: str, longest: Any) -> None:
    """In a process of its own, so that only the lead's pauses count."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        for path in ("/-/healthy", "/metrics"):
            began = time.monotonic()
            opener.open(f"http://{address}{path}").read()
            longest.value = max(longest.value, time.monotonic() - began)
            time.sleep(0.1)


async def measure(ranks: int, kind: str, lead: Lead, longest_pause: Any) -> Result:
    process, client = lead.process, lead.client
    count, began = ranks // RANKS_PER_HOST, time.monotonic()
    steady_from = began + 5 + min(count, 2_048) / 100 + count / 400  # to make the hosts and connect them
    steady_seconds = max(15, count / 800)
    fault_at, culprit = steady_from + steady_seconds, ranks * 5 // 8 + RANKS_PER_HOST + 3
    plan = Plan(count, min(16, max(count // 4, 1)), culprit, STALL_AFTER, began, fault_at, kind == "mismatch")
    hosts = [SimulatedHost(plan, index) for index in range(count)]
    channels = lead.channels(count if count <= MAX_CONNECTIONS else SHARED_CONNECTIONS)
    tasks = [asyncio.create_task(host.report(channels[at % len(channels)])) for at, host in enumerate(hosts)]

    async def sample_at(when: float) -> tuple[float, int]:
        await asyncio.sleep(when - time.monotonic())
        return cpu_seconds(process), sum(host.bytes_sent for host in hosts)

    (cpu_0, bytes_0), (cpu_1, bytes_1) = await sample_at(steady_from), await sample_at(fault_at)
    (job,) = await asyncio.to_thread(client.jobs)
    if job.watched_ranks != ranks:
        raise SystemExit(f"the lead hears only {job.watched_ranks} of {ranks} ranks")
    while not (incidents := await asyncio.to_thread(client.incidents)):
        if time.monotonic() > fault_at + GIVE_UP_SECONDS:
            raise SystemExit(f"no verdict at {ranks} ranks")
        await asyncio.sleep(0.1)
    named_at, waiting = time.monotonic(), 0 if plan.is_mismatch else ranks - 1
    if [(each.kind, list(each.culprits), len(each.waiting)) for each in incidents] != [
        (kind, [culprit], waiting)
    ]:
        raise SystemExit(f"a wrong verdict at {ranks} ranks: {incidents[0].kind}: {incidents[0].summary}")
    cpu_2, _ = await sample_at(until := named_at + max(10, count / 800))
    if not all(host.has_verdict for host in hosts) or len(await asyncio.to_thread(client.incidents)) != 1:
        raise SystemExit(
            f"the verdict did not reach every host, or did not stay the only one, at {ranks} ranks"
        )
    result = Result(
        named_at - fault_at - (0 if plan.is_mismatch else STALL_AFTER),
        (cpu_1 - cpu_0) / steady_seconds,
        (cpu_2 - cpu_1) / (until - fault_at),
        peak_bytes(process) / 2**20,
        longest_pause.value,
        (bytes_1 - bytes_0) / steady_seconds / count,
    )
    process.kill()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return result


async def connection_cost(lead: Lead) -> tuple[float, float]:
    """Bytes that each connection takes in the lead, and seconds of its CPU to accept one."""
    process = lead.process
    memory, cpu = process.memory_info().rss, cpu_seconds(process)
    channels = lead.channels(MAX_CONNECTIONS)
    for channel in channels:
        await channel.channel_ready()
    return (process.memory_info().rss - memory) / len(channels), (cpu_seconds(process) - cpu) / len(channels)


def run(ranks: int, kind: str) -> Result:
    context = multiprocessing.get_context("spawn")
    with running_lead() as lead:
        longest_pause = context.Value("d", 0.0, lock=False)
        probe = context.Process(
            target=_probe_quietly, args=(lead.client.sidecar().http, longest_pause), daemon=True
        )
        probe.start()
        try:
            return asyncio.run(measure(ranks, kind, lead, longest_pause))
        finally:
            probe.kill()
            gc.collect()


def _probe_quietly(address: str, longest: Any) -> None:
    try:
        _probe(address, longest)
    except OSError:  # the lead has been ended, or has failed
        longest.value = float("inf")


def misses(result: Result, ranks: int, kind: str, unmeasured_mib: float) -> Iterator[str]:
    targets = SCREENED_TARGETS if ranks > MAX_RANKS_UNSCREENED else TARGETS
    figures = {kind: result.seconds, "cores": max(result.steady_cores, result.fault_cores)}
    figures |= {"mib": result.peak_mib + unmeasured_mib, "pause": result.longest_pause}
    for name in (name for name, most in targets.items() if figures.get(name, 0) > most):
        yield f"{name} is {figures[name]:.2f}, over {targets[name]:g}"


def main() -> None:
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # a failure would be told once for each host
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ranks", nargs="*", type=int, default=[128, 2_048, 16_384, 131_072], help="powers of two from 128"
    )
    parser.add_argument("--fault", choices=["absent", "mismatch"], help="by default both")
    arguments = parser.parse_args()
    gc.disable()  # a collection among thousands of simulated hosts would silence them all for seconds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with running_lead() as lead:
        each_bytes, each_seconds = asyncio.run(connection_cost(lead))
    print(f"A connection takes {each_bytes / 1024:.0f} KiB, and {each_seconds * 1000:.2f} ms to accept.")
    header = (
        "Ranks",
        "Fault",
        "Verdict",
        "CPU, steady",
        "CPU, in the fault",
        "Memory",
        "Longest pause",
        "From a host",
    )
    print_table("The lead", header, [])
    missed = []
    for ranks in arguments.ranks:
        hosts = ranks // RANKS_PER_HOST
        more_mib = (hosts > MAX_CONNECTIONS) * hosts * each_bytes / 2**20
        for kind in [arguments.fault] if arguments.fault else ["absent", "mismatch"]:
            each = run(ranks, kind)
            memory = f"{each.peak_mib:,.0f} MiB" + (
                f", and {more_mib:,.0f} for connections" if more_mib else ""
            )
            print(
                f"| {ranks:,} | {kind} | {each.seconds:.1f} s | {each.steady_cores:.2f} cores"
                f" | {each.fault_cores:.2f} cores | {memory} | {each.longest_pause:.2f} s"
                f" | {each.bytes_per_host_second / 1000:.1f} kB/s |",
                flush=True,
            )
            missed += (f"at {ranks:,} ranks, {miss}" for miss in misses(each, ranks, kind, more_mib))
    if missed:
        raise SystemExit("Missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
