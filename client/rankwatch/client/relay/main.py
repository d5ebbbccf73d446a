"""The relay's entry point. The hooks start it with: ring fd, signal pipe fd, pidfd (or -1), socket."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rankwatch.client.relay.threads import name_this_thread
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring


def main() -> None:
    ring_fd, signals_fd, process_fd = map(int, sys.argv[1:4])
    ring = Ring(ring_fd)
    name_this_thread("rankwatch-relay")
    try:
        _relay(ring, signals_fd, process_fd, Path(sys.argv[4]))
    except Exception as error:
        # The relay has no terminal, so the trainer prints this.
        ring.notice.write(f"this rank's relay failed, so it trains on unwatched: {error!r}")
    os._exit(0)  # without waiting for gRPC's threads


def _relay(ring: Ring, signals_fd: int, process_fd: int, socket: Path) -> None:
    if ring.words[layout.VERSION] != layout.LAYOUT_VERSION:
        raise RuntimeError("rankwatch was upgraded while the trainer was starting")
    ring.words[layout.RELAY_PID] = os.getpid()

    # Imported here, so that a missing package is reported, and in this order, so that a death during
    # gRPC's slow import is still timed.
    from rankwatch.client.relay.trainer import Trainer

    hello = ring.facts.read(0)[0][0][1]
    trainer = Trainer(hello["placement"]["pid"], ring, signals_fd, process_fd)

    from rankwatch.client.relay.link import Link

    Link(ring, trainer, hello, socket).serve()
