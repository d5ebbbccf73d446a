"""These have moved."""

from rankwatch.daemon.sources.recent_operations import recent_operations

__all__ = ["recent_operations"]
