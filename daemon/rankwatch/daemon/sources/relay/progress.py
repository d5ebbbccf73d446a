from rankwatch.daemon.sources.progress import (
    MAX_MARKS,
    MAX_PAUSES,
    encode_intervals,
    host_progress,
    host_suspensions,
)

__all__ = ["MAX_MARKS", "MAX_PAUSES", "encode_intervals", "host_progress", "host_suspensions"]
