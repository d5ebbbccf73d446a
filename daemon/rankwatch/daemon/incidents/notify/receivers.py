"""The receivers that the flags name."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.daemon.incidents.notify.command import Command
from rankwatch.daemon.incidents.notify.delivery import Receiver


def receivers(webhook: str, on_incident: str) -> Iterator[Receiver]:
    if webhook:
        from rankwatch.daemon.incidents.notify.webhook import Webhook  # aiohttp is slow to import

        yield Webhook(webhook)
    if on_incident:
        yield Command(on_incident)
