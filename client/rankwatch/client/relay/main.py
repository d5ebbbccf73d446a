"""The relay's entry point. The hooks start it with: its descriptors with commas, and the socket."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from rankwatch.client.relay.threads import name_this_thread
from rankwatch.common.handover import Descriptors
from rankwatch.common.process_state import STOP_SIGNALS
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring


def main() -> None:
    # Schedulers signal every process of a job, and the trainer may go on. The relay ends with it anyway.
    for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fds = list(map(int, sys.argv[1].split(",")))
    ring = Ring(fds[0])
    name_this_thread("rankwatch-relay")
    try:
        _relay(ring, fds, Path(sys.argv[2]))
    except Exception as error:
        # The relay has no terminal, so the trainer prints this.
        ring.notice.write(f"this rank's relay failed, so it trains on unwatched: {error!r}")
    os._exit(0)  # without waiting for gRPC's threads


def _relay(ring: Ring, fds: list[int], socket: Path) -> None:
    if ring.words[layout.WRITTEN_BY] != layout.RELEASE_MARK:
        raise RuntimeError("rankwatch was upgraded after the trainer had started")
    ring.words[layout.RELAY_PID] = os.getpid()

    # Imported here, so that a missing package is reported, and in this order, so that a death during
    # gRPC's slow import is still timed.
    from rankwatch.client.relay.trainer import Trainer

    hello = ring.facts.read(ring.words[layout.FIRST_FACT])[0][0][1]
    trainer = Trainer(hello["placement"]["pid"], ring, Descriptors(*fds), hello["announced_ns"])

    from rankwatch.client.relay.connection import SidecarConnection

    SidecarConnection(ring, trainer, hello, socket).serve()
