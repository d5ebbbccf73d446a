"""The receivers that the flags name."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.history.notify.command import Command
from rankwatch.history.notify.delivery import Receiver


def receivers(webhook: str, on_incident: str) -> Iterator[Receiver]:
    if webhook:
        from rankwatch.history.notify.webhook import Webhook

        yield Webhook(webhook)
    if on_incident:
        yield Command(on_incident)
