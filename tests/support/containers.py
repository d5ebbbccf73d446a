"""Commands in PID namespaces of the test's own, which end whole when their first process does."""

import subprocess

import pytest

CONTAINER = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")

needs_containers = pytest.mark.skipif(
    subprocess.run([*CONTAINER, "true"], capture_output=True).returncode != 0,
    reason="PID namespaces cannot be made here",
)
