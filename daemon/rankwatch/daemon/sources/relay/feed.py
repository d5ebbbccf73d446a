"""These have moved."""

from rankwatch.daemon.sources.validation import MAX_BLIND_SPOTS

__all__ = ["MAX_BLIND_SPOTS"]
