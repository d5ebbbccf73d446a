"""These have moved."""

from rankwatch.daemon.sources.totals import RankTotals

__all__ = ["RankTotals"]
