"""The sidecar's two clocks: monotonic for judging, and the wall clock for people."""

from __future__ import annotations

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Now:
    monotonic: float
    wall: float


def read_clock() -> Now:
    return Now(time.monotonic(), time.time())
