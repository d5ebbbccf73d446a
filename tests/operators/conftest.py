import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("SLOW_CHECKS"):
        pytest.skip("a slow check: scripts/slow-checks runs it")
