"""Drives one real lead on loopback with simulated hosts: `python benchmarks/lead.py [RANKS...]`.

The lead is a dedicated one, so it uses mutual TLS, with a certificate that `openssl` makes. Each host has
a connection of its own, so 131,072 ranks need a limit of 17,000 open files.
Fails on a wrong verdict, and where a target is missed.
"""

from __future__ import annotations

import argparse
import asyncio
import asyncio.sslproto
import contextlib
import gc
import logging
import multiprocessing
import random
import resource
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from harness import cpu_seconds, peak_bytes, print_table, running_sidecar
from simulated_host import RANKS_PER_HOST, Plan, SimulatedHost

from rankwatch.client import Client
from rankwatch.daemon.cluster.member.reporter import connecting_seconds
from rankwatch.daemon.settings import split_address

STALL_AFTER = 10.0
GIVE_UP_SECONDS = 90.0
FAULTS = "absent", "mismatch", "splits"
# At every size. Those of the faults are seconds to the verdict.
TARGETS = {"absent": 3.0, "mismatch": 10.0, "splits": 10.0, "cores": 1.0, "mib": 1_536.0, "pause": 1.0}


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
    tls: ssl.SSLContext


@contextlib.contextmanager
def running_lead() -> Iterator[Lead]:
    """One self-signed certificate is the lead's, the hosts' and their authority."""
    with tempfile.TemporaryDirectory(prefix="rw-") as folder:
        cert, key = Path(folder, "tls.crt"), Path(folder, "tls.key")
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-nodes", "-days", "1", "-subj", "/CN=lead", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        context = ssl.create_default_context(cafile=cert)
        context.load_cert_chain(cert, key)
        tls = "--peer-tls=mutual", f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-ca={cert}"
        with running_sidecar("--peer-listen=127.0.0.1:0", *tls) as (process, client):
            yield Lead(process, client, context)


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
    count, culprit = ranks // RANKS_PER_HOST, ranks * 5 // 8 + RANKS_PER_HOST + 3
    plan = Plan(count, min(16, max(count // 4, 1)), culprit, STALL_AFTER, kind)
    hosts = [SimulatedHost(plan, index) for index in range(count)]
    address, loop = split_address(client.sidecar().peer_address), asyncio.get_running_loop()
    plan.began_at = time.monotonic()

    async def connect(host: SimulatedHost) -> None:
        await asyncio.sleep(random.uniform(0, connecting_seconds(ranks)))
        await loop.create_connection(lambda: host, *address, ssl=lead.tls, ssl_handshake_timeout=300)

    await asyncio.gather(*map(connect, hosts))
    connected_at = time.monotonic()
    while [job.watched_ranks for job in await asyncio.to_thread(client.jobs)] != [ranks]:
        if time.monotonic() > connected_at + GIVE_UP_SECONDS:
            raise SystemExit(f"the lead does not hear all {ranks} ranks: {max(h.problem for h in hosts)}")
        await asyncio.sleep(0.5)
    steady_from = time.monotonic() + 5 + count / 1_600  # until all hosts report at their full rate
    plan.strike_after(steady_from + 15)
    fault_at, steady_seconds = plan.fault_at, plan.fault_at - steady_from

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
    named_at, waiting = time.monotonic(), ranks - 1 if kind == "absent" else 0
    if [(each.kind, list(each.culprits), len(each.waiting)) for each in incidents] != [
        (kind.replace("splits", "mismatch"), [culprit], waiting)
    ]:
        raise SystemExit(f"a wrong verdict at {ranks} ranks: {incidents[0].kind}: {incidents[0].summary}")
    cpu_2, _ = await sample_at(until := named_at + max(10, count / 800))
    if not all(host.has_verdict for host in hosts) or len(await asyncio.to_thread(client.incidents)) != 1:
        raise SystemExit(
            f"the verdict did not reach every host, or did not stay the only one, at {ranks} ranks"
        )
    result = Result(
        named_at - fault_at - STALL_AFTER * (kind == "absent"),
        (cpu_1 - cpu_0) / steady_seconds,
        (cpu_2 - cpu_1) / (until - fault_at),
        peak_bytes(process) / 2**20,
        longest_pause.value,
        (bytes_1 - bytes_0) / steady_seconds / count,
    )
    process.kill()
    return result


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


def misses(result: Result, kind: str) -> Iterator[str]:
    figures = {kind: result.seconds, "cores": max(result.steady_cores, result.fault_cores)}
    figures |= {"mib": result.peak_mib, "pause": result.longest_pause}
    for name in (name for name, most in TARGETS.items() if figures.get(name, 0) > most):
        yield f"{name} is {figures[name]:.2f}, over {TARGETS[name]:g}"


def main() -> None:
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # a failure would be told once for each host
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ranks", nargs="*", type=int, default=[128, 2_048, 16_384, 131_072], help="powers of two from 128"
    )
    parser.add_argument("--fault", choices=FAULTS, help="by default each")
    arguments = parser.parse_args()
    gc.disable()  # a collection among thousands of simulated hosts would silence them all for seconds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The simulated hosts would otherwise take 256 KiB each for reading.
    asyncio.sslproto.SSLProtocol.max_size = 16 * 1024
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
        for kind in [arguments.fault] if arguments.fault else FAULTS:
            each = run(ranks, kind)
            print(
                f"| {ranks:,} | {kind} | {each.seconds:.1f} s | {each.steady_cores:.2f} cores"
                f" | {each.fault_cores:.2f} cores | {each.peak_mib:,.0f} MiB | {each.longest_pause:.2f} s"
                f" | {each.bytes_per_host_second / 1000:.1f} kB/s |",
                flush=True,
            )
            missed += (f"at {ranks:,} ranks, {miss}" for miss in misses(each, kind))
    if missed:
        raise SystemExit("Missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
