"""What the relay and the sidecar cost: `python benchmarks/pipeline.py [relay] [paced] [flat-out]`."""

from __future__ import annotations

import sys
import time

import simulated_relay
from contest import NATIVE, entered
from harness import cpu_seconds, peak_bytes, print_table, running_sidecar, scrape, with_spread
from simulated_relay import RANKS, Relay, Script, packed

from rankwatch.client import Client
from rankwatch.common.limits import FLOWING_BATCH_SECONDS

RATE = 1_000
BACKENDS = ("nccl", "gloo")
WINDOWS, WINDOW_SECONDS = 8, 2
FLAT_OUT_ROUNDS, FLAT_OUT_BATCHES, FLAT_OUT_OPERATIONS = 8, 12, 4_000
CULPRIT = 5


def _relayed(workload: str) -> list[str]:
    with running_sidecar() as (_, client), entered([NATIVE], 1, client.socket) as (trainers,):
        trainers.run(workload, 2 * RATE, RATE)
        process, shares = trainers.relay(), []
        for _ in range(WINDOWS):
            before = cpu_seconds(process)
            trainers.run(workload, WINDOW_SECONDS * RATE, RATE)
            shares.append(100 * (cpu_seconds(process) - before) / WINDOW_SECONDS)
        return [workload, with_spread(shares, 2), f"{peak_bytes(process) / 1e6:.0f} MB"]


def relay() -> None:
    rows = [_relayed(workload) for workload in ("gloo", "new_sizes")]
    print_table(f"A relay at {RATE:,} operations a second", ["Calls", "% of a core", "Peak memory"], rows)


def _paced(backend: str) -> list[str]:
    with running_sidecar() as (sidecar, client):
        ranks = simulated_relay.join(client.socket, "paced", backend)
        shares, scrapes, due, tick = [], [], time.monotonic_ns(), int(FLOWING_BATCH_SECONDS * 1e9)
        for _ in range(1 + WINDOWS):
            before = cpu_seconds(sidecar)
            for _ in range(round(WINDOW_SECONDS / FLOWING_BATCH_SECONDS)):
                due += tick
                batches = [
                    packed(script.operations(round(RATE * FLOWING_BATCH_SECONDS), due - tick, due))
                    for _, script in ranks
                ]
                time.sleep(max(due - time.monotonic_ns(), 0) / 1e9)
                for (each, _), batch in zip(ranks, batches, strict=True):
                    each.send(batch)
            shares.append(100 * (cpu_seconds(sidecar) - before) / WINDOW_SECONDS)
            address, began = client.sidecar().http, time.monotonic()
            scrape(address)
            scrapes.append(1e3 * (time.monotonic() - began))
        _prove_checked(ranks, client)
        return [
            backend,
            with_spread(shares[1:]),
            f"{peak_bytes(sidecar) / 1e6:.0f} MB",
            with_spread(scrapes[1:]),
        ]


def _flat_out(backend: str) -> list[str]:
    with running_sidecar("--stall-after=1h") as (sidecar, client):
        ranks, rates = simulated_relay.join(client.socket, "flat-out", backend), []
        for _ in range(FLAT_OUT_ROUNDS):
            now, span = time.monotonic_ns(), 10_000_000
            batches = [
                (each, script.operations(FLAT_OUT_OPERATIONS, now + number * span, now + (number + 1) * span))
                for number in range(FLAT_OUT_BATCHES)
                for each, script in ranks
            ]
            events = sum(len(batch.events.kinds) for _, batch in batches)
            ready = [(each, packed(batch)) for each, batch in batches]
            before = cpu_seconds(sidecar)
            for number, (each, data) in enumerate(ready):
                each.send(data, ahead=int(number < len(ready) - RANKS))
            time.sleep(0.3)  # for the checks of the last batches
            rates.append(events / (cpu_seconds(sidecar) - before))
        _prove_checked(ranks, client)
        return [backend, with_spread(rates, 0), f"{peak_bytes(sidecar) / 1e6:.0f} MB"]


def _prove_checked(ranks: list[tuple[Relay, Script]], client: Client) -> None:
    """The very last operation is a mismatch, which must be the only incident."""
    simulated_relay.finish(ranks, CULPRIT)
    while client.jobs()[0].state != "ended":
        time.sleep(0.1)
    found = [(each.kind, list(each.culprits)) for each in client.incidents()]
    if found != [("mismatch", [CULPRIT])]:
        raise SystemExit(f"a wrong verdict: {found}")


def main() -> None:
    parts = sys.argv[1:] or ["relay", "paced", "flat-out"]
    if "relay" in parts:
        relay()
    if "paced" in parts:
        title = f"A sidecar with {RANKS} ranks at {RATE:,} operations a second each"
        print_table(title, ["", "% of a core", "Peak memory", "`/metrics`, ms"], list(map(_paced, BACKENDS)))
    if "flat-out" in parts:
        header = ["", "Events for each second of CPU", "Peak memory"]
        print_table("A sidecar flat out", header, list(map(_flat_out, BACKENDS)))


if __name__ == "__main__":
    main()
