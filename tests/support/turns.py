"""Tests run two at a time. Those that measure time, or use the machine's GPUs or services, run alone."""

import fcntl
from pathlib import Path

import pytest

LOCKS = Path(__file__).parents[2] / ".tools" / "turns"


def _runs_alone(item):
    return item is not None and any(map(item.get_closest_marker, ["alone", "slow"]))


class Turns:
    def __init__(self):
        LOCKS.mkdir(parents=True, exist_ok=True)
        self._door, self._machine = (LOCKS / "door").open("w"), (LOCKS / "machine").open("w")
        self._alone = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that waiting is no part of a test's time limit
    def pytest_runtest_protocol(self, item, nextitem):
        if not self._alone:
            self._alone = _runs_alone(item)
            # Whoever waits holds the door, or other tests could overtake it for ever.
            fcntl.flock(self._door, fcntl.LOCK_EX)
            fcntl.flock(self._machine, fcntl.LOCK_EX if self._alone else fcntl.LOCK_SH)
            fcntl.flock(self._door, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            # A module's fixture may keep jobs running from one test to the next.
            self._alone = self._alone and _runs_alone(nextitem)
            if not self._alone:
                fcntl.flock(self._machine, fcntl.LOCK_UN)
