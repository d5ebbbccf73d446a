"""When the sidecar runs Python's cycle collector."""

from __future__ import annotations

import gc

# Of the ranks that are kept. A full collection scans them all, so this keeps its cost in step with its gain.
_FORGOTTEN_SHARE = 0.25


def collect_rarely() -> None:
    """A large job's snapshot is a million objects, which the default thresholds would scan too often.

    Young collections stay small, since each is a pause.
    """
    gc.freeze()
    gc.set_threshold(20_000, 3, 250)


class ForgottenJobs:
    """A snapshot is full of cycles and lives long, so with those thresholds nothing else would free it."""

    def __init__(self) -> None:
        self._ranks = 0

    def add(self, forgotten_ranks: int, kept_ranks: int) -> None:
        self._ranks += forgotten_ranks
        if self._ranks > _FORGOTTEN_SHARE * kept_ranks:
            self._ranks = 0
            gc.collect()
