"""How a job's ranks learn where its lead sidecar is. Standard library only."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

MAX_ADDRESSES = 4

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]{2,45}\]|[A-Za-z0-9_.-]{1,253}):[0-9]{1,5}")


def lead_file(socket: Path) -> Path:
    """Where a sidecar with peers switched on leaves the lead's address, with no host if it has any."""
    return Path(f"{socket}.lead")


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def run_of(secret: str) -> str:
    """The run's public id. A lead can check a secret against it without having been told the secret."""
    return hashlib.sha256(secret.encode()).hexdigest()[:32]
