"""Passes the lead sidecar's address and the job's secret from rank 0 to the others, through the job's store.

Only a short-lived thread of ours reads the store, and never a key that may be missing, so a dead or frozen
store cannot hold up training.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from rankwatch.common.addresses import find_socket
from rankwatch.hooks.process.threads import Thread
from rankwatch.hooks.taps.run import TrainerRun
from rankwatch.proto.membership import MAX_ADDRESSES, is_address, lead_file, run_of

KEY = "rankwatch/lead"
THREAD_NAME = "rankwatch-find"

# The store can die with rank 0 a moment after the start, so initialisation waits this long for a first try.
_FIRST_TRY_SECONDS = 0.5
# On NCCL, initialisation does not wait for rank 0, which may not have published yet.
_RETRY_SECONDS = (1.0, 5.0, 30.0)


def lead_addresses() -> list[str]:
    """Empty if this host's sidecar has no peers."""
    try:
        with lead_file(find_socket()).open() as file:
            address = file.read(512).strip()
    except (OSError, ValueError):
        return []
    hosts = (os.environ.get("MASTER_ADDR", ""), socket.gethostname()) if address.startswith(":") else ("",)
    candidates = (f"[{host}]{address}" if ":" in host else host + address for host in dict.fromkeys(hosts))
    return list(filter(is_address, candidates))


def begin_discovery(run: TrainerRun, store: Any) -> None:
    """Before the default group is made."""
    if run.spans_hosts and (addresses := lead_addresses()):
        run.discovery = discovery = Discovery(
            store, run.rank, functools.partial(run.recorder.fact, "membership")
        )
        if run.rank == 0:
            discovery.publish(addresses)


def end_discovery(run: TrainerRun, succeeded: bool) -> None:
    if run.discovery:
        run.discovery.look_first() if succeeded else run.discovery.close()


class Discovery:
    def __init__(self, store: Any, rank: int, report: Callable[[dict[str, Any]], object]) -> None:
        self._store = store
        self._rank = rank
        self._report = report
        self._known = b""
        self._retries = list(_RETRY_SECONDS)
        self._tried_at = monotonic()
        self._thread: Thread | None = None

    def publish(self, addresses: list[str]) -> None:
        """On rank 0, before its backend is made, so that whoever has met rank 0 since will find it."""
        value = json.dumps({"secret": os.urandom(32).hex(), "lead_addresses": addresses})
        store, self._store = self._store, None
        self._report(json.loads(value))
        self._start(lambda: store.set(KEY, value)).join(_FIRST_TRY_SECONDS)

    def look_first(self) -> None:
        if self._store is not None:
            self._start(self._look).join(_FIRST_TRY_SECONDS)

    def look_again(self, has_met_rank_0: Callable[[], bool]) -> None:
        """From the polling thread. What is read after meeting rank 0 cannot be left from an earlier try."""
        if self._store is None or self._thread is None or self._thread.is_alive():
            return
        if has_met_rank_0():
            self._start(lambda: self._look(last=True))
        elif not self._known and self._retries and monotonic() - self._tried_at >= self._retries[0]:
            self._retries.pop(0)
            self._start(self._look)

    def close(self) -> None:
        """A reference to the store would keep rank 0's port open."""
        self._store = None
        if self._thread:
            self._thread.join(_FIRST_TRY_SECONDS)

    def _start(self, work: Callable[[], None]) -> Thread:
        def run() -> None:
            # Without it the job is still watched, host by host.
            with contextlib.suppress(Exception):
                work()

        self._tried_at = monotonic()
        self._thread = Thread(THREAD_NAME, run)
        return self._thread

    def _look(self, last: bool = False) -> None:
        store = self._store
        if last:
            self._store = None
        if not (self._known or store.check([KEY])) or (value := store.get(KEY)) == self._known:
            return
        found = json.loads(value)
        # A store can outlive an elastic restart. What this rank has seen before belongs to an earlier try.
        if store.add(f"rankwatch/seen/{run_of(found['secret'])}/{self._rank}", 1) == 1:
            self._known = value
            addresses = [each for each in found["lead_addresses"][:MAX_ADDRESSES] if is_address(each)]
            self._report({"secret": str(found["secret"])[:128], "lead_addresses": addresses})
