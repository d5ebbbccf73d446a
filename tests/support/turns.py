"""Which tests run side by side, and in what order.

Most tests wait more than they compute, so more of them than cores run at once. Those that measure time go
first, beside each other and one worker's unit tests, which leaves them a core.
"""

import fcntl
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
LOCKS = TESTS.parent / ".tools" / "turns"
UNIT, MEASURES_TIME, ALONE, ORDINARY = range(4)  # in the order in which they run
# Within their kind these go first, or the other workers would wait for them at the end.
LONG = "test_property", "test_prometheus", "test_restarts", "test_soak", "remaking_groups"


def _kind(item):
    if TESTS / "unit" in item.path.parents:
        return UNIT
    if item.get_closest_marker("alone") or item.get_closest_marker("slow"):
        return ALONE
    return MEASURES_TIME if item.get_closest_marker("measures_time") else ORDINARY


def _in_order(items):
    """Each file's tests are spread over the run, so that those that compute meet those that wait."""
    counts, seen = Counter(item.path for item in items), Counter()

    def place(item):
        seen[item.path] += 1
        is_long = any(name in item.nodeid for name in LONG)
        return _kind(item), 0 if is_long else seen[item.path] / (counts[item.path] + 1)

    return sorted(items, key=place)


class Turns:
    def __init__(self):
        LOCKS.mkdir(parents=True, exist_ok=True)
        self._door = (LOCKS / "door").open("w")
        self._locks = {kind: (LOCKS / str(kind)).open("w") for kind in (MEASURES_TIME, ORDINARY)}
        self._held = None

    @pytest.hookimpl(wrapper=True)  # so that the groups are there before xdist reads them
    def pytest_collection_modifyitems(self, items):
        spare_a_core = MEASURES_TIME in map(_kind, items)
        for item in items:
            if _kind(item) == UNIT and spare_a_core:
                item.add_marker(pytest.mark.xdist_group("unit"))
            elif item.path.parent.name in ("unit", "operators"):  # a module's tests share its servers
                item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{_kind(item)}"))
        result = yield
        items[:] = _in_order(items)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that waiting is no part of a test's time limit
    def pytest_runtest_protocol(self, item, nextitem):
        kind = _kind(item)
        if kind not in (UNIT, self._held):
            self._wait_for_turn(kind)
        try:
            return (yield)
        finally:
            # A module's fixture may keep jobs running from one test to the next.
            if kind == ORDINARY or nextitem is None or _kind(nextitem) != kind:
                for lock in self._locks.values():
                    fcntl.flock(lock, fcntl.LOCK_UN)
                self._held = None

    def _wait_for_turn(self, kind):
        # Whoever waits holds the door, or tests of another kind could overtake it for ever.
        fcntl.flock(self._door, fcntl.LOCK_EX)
        for other, lock in self._locks.items():
            fcntl.flock(lock, fcntl.LOCK_SH if other == kind else fcntl.LOCK_EX)
            if kind not in (other, ALONE):
                fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(self._door, fcntl.LOCK_UN)
        self._held = kind
