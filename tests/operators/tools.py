"""Finds the programs that scripts/tools installs. Without one a test skips, or in CI fails."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = ROOT / "dashboards" / "prometheus" / "rules.yaml"


def missing(what):
    if os.environ.get("CI") or os.environ.get("SLOW_CHECKS"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed: scripts/tools installs it")


def program(name):
    folders = [*map(str, ROOT.glob(".tools/*/bin")), os.environ["PATH"], "/usr/sbin"]
    # The system's first: a conda environment brings its own openssl, and more.
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders)) or missing(name)


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def output_of(name, *arguments, **options):
    done = run(name, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def serving(name, *arguments, log, **options):
    command = [program(name), *map(str, arguments)]
    with log.open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
