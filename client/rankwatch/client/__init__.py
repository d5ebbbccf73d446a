"""A typed client for a sidecar's queries.

from rankwatch.client import Client

with Client() as client:
    for incident in client.incidents(open_only=True):
        print(incident.kind, incident.culprits, incident.summary)
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankwatch.client.queries import Client, NoSuchIncident, NoSuchJob, SidecarUnavailable, WrongToken

__all__ = ["Client", "NoSuchIncident", "NoSuchJob", "SidecarUnavailable", "WrongToken"]


def __getattr__(name: str) -> Any:
    # Lazy, so that a relay is watching its trainer before it spends time importing gRPC.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rankwatch.client import queries

    return getattr(queries, name)
