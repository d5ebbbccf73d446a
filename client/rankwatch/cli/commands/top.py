"""`rankwatch top`: asks the sidecar again and again, and redraws the terminal."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live

from rankwatch.cli.connection import OtherRelease, connect, require_own_release
from rankwatch.client import Client, SidecarUnavailable
from rankwatch.present.terminal.drawing import BLANK, show, text
from rankwatch.present.terminal.top import RankKey, Sample, screen

MAX_INTERVAL_SECONDS = 3_600

_PRINTED_WIDTH = 1_000


class _Sampler:
    def __init__(self, client: Client, job: str) -> None:
        self._client, self._job = client, job
        self._operations: dict[RankKey, int] = {}
        self._taken_at = 0.0

    def take(self) -> Sample:
        host = require_own_release(self._client.sidecar()).host
        jobs = [job for job in self._client.jobs() if self._job in ("", job.name)]
        now, before = time.monotonic(), self._operations
        self._operations = {(job.run, r.placement.rank): r.operations for job in jobs for r in job.ranks}
        rates = {
            key: max(number - before[key], 0) / (now - self._taken_at)
            for key, number in self._operations.items()
            if key in before
        }
        self._taken_at = now
        incidents = self._client.incidents(job=self._job, open_only=True)
        return Sample(host, jobs, incidents, rates)


def show_top(socket: Path, job: str, interval: float, once: bool) -> None:
    """Raises SidecarUnavailable if there is none at the start. Later it waits for the sidecar's return."""
    with connect(socket) as client:
        sampler = _Sampler(client, job)
        first = sampler.take()
        if sys.stdout.isatty() and not once:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(sampler, first, interval)
        else:
            time.sleep(interval)  # rates take two samples
            width = Console().width if sys.stdout.isatty() else _PRINTED_WIDTH
            show(screen(sampler.take(), width, None))


def _watch(sampler: _Sampler, sample: Sample, interval: float) -> None:
    # So that `kill` too leaves the terminal as it was.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console, problem = Console(highlight=False), ""
    with _single_keys() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            hint = "q quits. `rankwatch explain INCIDENT` shows the evidence."
            footer = text(f"Not current: {problem}.", "bold red") if problem else text(hint, "dim")
            live.update(
                Group(*screen(sample, console.width, console.height - 2), BLANK, footer),
                refresh=True,
            )
            if select.select(keyboard, [], [], interval)[0] and os.read(keyboard[0], 1) in (b"q", b"Q", b""):
                return
            try:
                sample, problem = sampler.take(), ""
            except (OtherRelease, SidecarUnavailable) as error:
                problem = str(error)


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    if not sys.stdin.isatty():
        yield []
        return
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        yield [keyboard]
    finally:
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)
