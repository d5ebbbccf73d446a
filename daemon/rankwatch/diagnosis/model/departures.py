"""What a rank's departure shows of why it left."""

from __future__ import annotations

import signal

from rankwatch.common.limits import RELAY_LOOK_SECONDS
from rankwatch.diagnosis.model.snapshot import Departure, Rank

# Relays time signals and deaths when they wake up, so those times are only this good.
RELAY_LAG = RELAY_LOOK_SECONDS
# Signals, errors and departures that have one cause come within this time of the first. A verdict that the
# rest of them could change waits that long.
SETTLING_SECONDS = 2.0
# A dying process closes its connections before it is gone, long before if it has a GPU to release.
DYING_SECONDS = 30.0
# A job may save a checkpoint between being told to stop and stopping.
CANCELLATION_SECONDS = 600.0

# A launcher, or the first process of a container, ends the other ranks within this time of a bad exit.
TEARDOWN_SECONDS = 5.0
# Slurm, Kubernetes and torchrun all give 30 s by default.
_SHORTEST_GRACE_SECONDS = 25.0
# Memory is sampled twice a second, so the last sample falls short of the limit that was hit.
_NEARLY_FULL = 0.9


def was_told_to_stop(rank: Rank) -> bool:
    """It left because of a signal."""
    if rank.departure is None or rank.stop_signal_at is None:
        return False
    return -RELAY_LAG <= rank.departure.left_at - rank.stop_signal_at <= CANCELLATION_SECONDS


def left_cleanly(rank: Rank) -> bool:
    """It came to the end of its program."""
    departure = rank.departure
    if departure is None or was_told_to_stop(rank):
        return False
    return not (departure.vanished or departure.exception or departure.exit_status)


def may_have_outstayed_a_signal(rank: Rank) -> bool:
    """Schedulers kill a job that has not stopped when its grace period is over."""
    departure, signalled_at = rank.departure, rank.survived_signal_at
    if departure is None or signalled_at is None or not departure.vanished or departure.exception:
        return False
    in_time = _SHORTEST_GRACE_SECONDS <= departure.left_at - signalled_at <= CANCELLATION_SECONDS
    return in_time and departure.exit_status in (None, -signal.SIGKILL)


def went_with_its_container(departure: Departure) -> bool:
    """Nothing shows a cause of its own."""
    return (
        departure.with_relay and not departure.exception and departure.exit_status in (None, -signal.SIGKILL)
    )


def is_nearly_full(departure: Departure) -> bool:
    return departure.cgroup_bytes >= _NEARLY_FULL * departure.cgroup_limit_bytes > 0
