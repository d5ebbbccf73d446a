"""What the benchmarks share: a real sidecar, readings of a process, and tables."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from rankwatch.client import Client, SidecarUnavailable

_ANSWER_SECONDS = 30.0


@contextlib.contextmanager
def running_sidecar(*flags: str) -> Iterator[tuple[psutil.Process, Client]]:
    """Its state folder is that of `client.socket`."""
    with tempfile.TemporaryDirectory(prefix="rw-") as folder:
        command = [sys.executable, "-m", "rankwatch.cli", "daemon", "--http=127.0.0.1:0", *flags]
        command += [f"--socket={folder}/s", f"--state-dir={folder}"]
        sidecar = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            with Client(Path(folder, "s"), timeout=_ANSWER_SECONDS) as client:
                while not _answers(client):
                    if sidecar.poll() is not None:
                        raise SystemExit("the sidecar did not start")
                    time.sleep(0.1)
                yield psutil.Process(sidecar.pid), client
        finally:
            sidecar.kill()
            sidecar.wait()


def _answers(client: Client) -> bool:
    with contextlib.suppress(SidecarUnavailable):
        return bool(client.sidecar().http)
    return False


def scrape(address: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as answer:
        return str(answer.read().decode())


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, from the kernel's own clock for it: /proc counts only in ticks of 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)


def peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def with_spread(values: Sequence[float], digits: int = 1) -> str:
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
