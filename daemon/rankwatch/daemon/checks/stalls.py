"""Follows long waits to where they end: a rank (`absent`), a cycle (`deadlock`) or an operation (`stuck`)."""

from __future__ import annotations

from rankwatch.daemon.checks.absent import find_absent, find_unheard
from rankwatch.daemon.checks.deadlock import find_deadlock
from rankwatch.daemon.checks.finding import UNDECIDED, Verdict
from rankwatch.daemon.checks.moment import SIGNAL_SECONDS, Moment
from rankwatch.daemon.checks.stall import Stall, has_stalled
from rankwatch.daemon.checks.stuck import find_stuck
from rankwatch.daemon.checks.wait_graph import WaitGraph
from rankwatch.daemon.checks.waits import waits_of
from rankwatch.daemon.snapshot import NEVER

# Waits shorter than this share of the stall threshold are ordinary, and are not followed.
_SHORT_WAIT = 0.25


def check_stalls(moment: Moment) -> Verdict:
    waits = {rank.number: waits_of(moment, rank) for rank in moment.ranks if moment.hears(rank)}
    stalled = [wait for own in waits.values() for wait in own if has_stalled(moment, wait)]
    if not stalled:
        return None
    if any(moment.horizon < (rank.stop_signal_at or NEVER) + SIGNAL_SECONDS for rank in moment.ranks):
        return UNDECIDED  # the whole job may be being cancelled
    shortest = _SHORT_WAIT * moment.job.stall_after
    followed = {
        rank: [wait for wait in own if wait.until is not None or wait.seconds(moment.horizon) >= shortest]
        for rank, own in waits.items()
    }
    stall = Stall(moment, WaitGraph(moment, followed), stalled)
    for find in (find_absent, find_deadlock, find_stuck, find_unheard):
        if finding := find(stall):
            return finding
    # The ranks at the ends are moving, or have only just begun to wait. After a timeout, `failed` reports it.
    return None if stall.gave_up else UNDECIDED
