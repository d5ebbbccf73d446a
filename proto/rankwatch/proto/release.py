"""The ring and the streams are internal, so their two ends must be of one release. Standard library only."""

from __future__ import annotations

RELEASE = "0.4.0"  # as in pyproject.toml
# In the gRPC metadata with which a sidecar refuses a stream.
RELEASE_KEY = "rankwatch-release"
UPGRADE_BOTH = "upgrade both to the same release"


def mismatch(**releases: str) -> str:
    """The line for two ends, such as `trainer` and `sidecar`. The first releases did not name themselves."""
    (one, its), (other, others) = ((end, release or "0.2 or older") for end, release in releases.items())
    return f"the {one} has rankwatch {its} and the {other} has {others}: {UPGRADE_BOTH}"
