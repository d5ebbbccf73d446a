"""How soon a fault in a real job of three Gloo ranks is named: `python benchmarks/verdicts.py`."""

from __future__ import annotations

import time

from contest import NATIVE, entered
from harness import print_table, running_sidecar, with_spread

from rankwatch.client import Client

REPEATS = 5
STALL_AFTER = 2.0
GIVE_UP_SECONDS = 30.0
KINDS = {"mismatch": 0.0, "exited": 0.0, "absent": STALL_AFTER}  # and what each must wait out


def _seconds_to_name(kind: str, client: Client) -> float:
    with entered([NATIVE], 3, client.socket) as (trainers,):
        trainers.run("gloo", 300, 100)
        began = time.monotonic()
        trainers.tell(kind, 1)
        while not (found := [each for each in client.incidents(job=trainers.job) if each.culprits]):
            if time.monotonic() - began > GIVE_UP_SECONDS:
                raise SystemExit(f"no verdict for {kind}")
            time.sleep(0.02)
        seconds = time.monotonic() - began
        for rank in trainers.ranks:
            rank.kill()
    if [(each.kind, list(each.culprits)) for each in found] != [(kind, [1])]:
        raise SystemExit(f"a wrong verdict for {kind}: {found[0].summary}")
    return seconds


def main() -> None:
    with running_sidecar(f"--stall-after={STALL_AFTER}s") as (_, client):
        rows = [
            [
                f"`{kind}`",
                with_spread([_seconds_to_name(kind, client) - threshold for _ in range(REPEATS)], 2),
            ]
            for kind, threshold in KINDS.items()
        ]
    print_table(
        "Seconds from a fault, or from its threshold, to the culprit's name", ["Kind", "Seconds"], rows
    )


if __name__ == "__main__":
    main()
