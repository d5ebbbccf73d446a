"""Reads a state folder when no sidecar answers."""

from __future__ import annotations

from pathlib import Path

from rankwatch.cli.log import say
from rankwatch.client import SidecarUnavailable
from rankwatch.history.sinks.store import Store, side_stores
from rankwatch.present.text import count
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident


def stores_in(state_dir: Path) -> list[Store]:
    return [store for store in (Store(state_dir), *side_stores(state_dir)) if store.exists()]


def require_stores(state_dir: Path, why: SidecarUnavailable) -> list[Store]:
    if not (stores := stores_in(state_dir)):
        raise SidecarUnavailable(f"{why}, and no incidents are stored in {state_dir}")
    return stores


def stored_incidents(stores: list[Store]) -> list[Incident]:
    """Oldest first."""
    found: dict[str, Incident] = {}
    for store in stores:
        incidents, damaged = store.load()
        found |= {each.id: each for each in incidents}
        if damaged:
            say(f"warning: {count(damaged, 'incident')} in {store.path} cannot be read")
    return sorted(found.values(), key=lambda each: each.opened_at)


def stored_attempts(stores: list[Store]) -> list[Attempt]:
    return list({each.run: each for store in stores for each in store.load_attempts()}.values())
