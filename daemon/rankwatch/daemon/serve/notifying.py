"""Sends a sidecar's notices, for all its jobs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path

from rankwatch.daemon.sidecar import Sidecar
from rankwatch.history.notify.delivery import Deliveries
from rankwatch.history.notify.notice import Notice
from rankwatch.history.notify.notifier import Notifier
from rankwatch.history.notify.receivers import receivers
from rankwatch.history.notify.sender import LocalRanks, sidecar_sends
from rankwatch.history.notify.unsent import UnsentFile
from rankwatch.proto.v1.query_pb2 import Incident

_LOOK_SECONDS = 0.2

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def notifying(sidecar: Sidecar, state_dir: Path) -> AsyncIterator[None]:
    deliveries = Deliveries(receivers(sidecar.settings.webhook, sidecar.settings.on_incident), log.warning)

    def send(notice: Notice) -> None:
        if sidecar_sends(notice.incident, _local_ranks(sidecar, notice.incident)):
            deliveries.submit(notice)

    notifier, unsent = Notifier(send), UnsentFile(state_dir)
    notifier.resume(reversed(sidecar.registry.incidents()), time.monotonic(), unsent.saved)

    def save_unsent() -> None:
        unsent.save(notifier.unsent(deliveries.unsent()))

    def take(incident: Incident) -> None:
        notifier.take(incident, time.monotonic())
        save_unsent()

    async def advance() -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            notifier.advance(time.monotonic())
            save_unsent()

    sidecar.registry.on_change = take
    timer = asyncio.create_task(advance())
    try:
        yield
    finally:
        timer.cancel()
        notifier.flush()
        deliveries.close()
        save_unsent()
        unsent.close()


def _local_ranks(sidecar: Sidecar, incident: Incident) -> LocalRanks | None:
    runs = (run for run in sidecar.runs if run.id == incident.run)
    return next((LocalRanks(run.feeds, run.job.world_size) for run in runs), None)
