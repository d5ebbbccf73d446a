"""Runs the threads that read the hardware, and gives their events to the relay's batches."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankwatch.client.relay.hardware.log import HardwareLog
from rankwatch.client.relay.hardware.ports import Port, find_ports
from rankwatch.client.relay.threads import start_thread

if TYPE_CHECKING:
    from rankwatch.client.relay.hardware.gpus import Gpu

SWITCH_VARIABLE = "RANKWATCH_HARDWARE"
MAX_WATCHED_GPUS = 8
LOOK_SECONDS = 1.0
# The longest that a rank's last batch waits for what may have killed it.
LAST_LOOK_SECONDS = 0.25


def is_switched_off() -> bool:
    return os.environ.get(SWITCH_VARIABLE, "").strip().lower() in ("0", "false", "no", "off")


class HardwareMonitor:
    def __init__(self) -> None:
        self.log = HardwareLog()
        self._is_on = not is_switched_off()
        self._uuids: set[str] = set()
        self._gpus: list[Gpu] = []
        self._threads: list[threading.Thread] = []
        self._ending = threading.Event()

    def watch_ports(self) -> None:
        if self._is_on:
            self._start("rankwatch-ports", self._read_ports)

    def watch_gpu(self, uuid: str) -> None:
        if self._is_on and uuid and uuid not in self._uuids and len(self._uuids) < MAX_WATCHED_GPUS:
            self._uuids.add(uuid)
            self._start("rankwatch-gpu", lambda: self._read_gpu(uuid))

    def check_deadlines(self) -> None:
        for gpu in self._gpus:
            gpu.check_deadlines()

    def finish(self) -> None:
        """Has every thread take a last look, and gives up on those that hang."""
        if not self._ending.is_set():
            self._ending.set()
            deadline = time.monotonic() + LAST_LOOK_SECONDS
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, name: str, read: Callable[[], None]) -> None:
        # The rank is watched all the same if the host has no thread to spare.
        with contextlib.suppress(RuntimeError):
            self._threads.append(start_thread(name, read))

    def _keep_looking(self, look: Callable[[bool], None]) -> None:
        look(True)
        while not self._ending.wait(LOOK_SECONDS):
            look(False)
        look(True)

    def _read_ports(self) -> None:
        def look(thoroughly: bool) -> None:
            for port in ports:
                port.look(thoroughly)

        if ports := [Port(folder, self.log) for folder in find_ports()]:
            self._keep_looking(look)

    def _read_gpu(self, uuid: str) -> None:
        try:  # here, so that a rank without a GPU never loads it
            from rankwatch.client.relay.hardware.gpus import Gpu
        except ImportError:
            return
        gpu = Gpu(uuid, self.log)
        self._gpus.append(gpu)
        if gpu.open():
            if gpu.gives_xids:
                self._start("rankwatch-xids", lambda: self._read_xids(gpu))
            self._keep_looking(gpu.look)

    def _read_xids(self, gpu: Gpu) -> None:
        while gpu.wait_for_xid() or not self._ending.is_set():
            pass
