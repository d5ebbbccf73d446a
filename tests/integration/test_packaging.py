"""What users install works away from the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.sidecar import describe

ROOT = Path(__file__).parents[2]
SHIPPED = ("proto", "hooks", "client", "daemon")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_rankwatch_runs_the_demo(folder, source):
    copy = folder / "copy"
    for name in SHIPPED:
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, copy)
        (requirement,) = folder.glob("*.whl")
    else:
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            call(*git, *step)
        requirement = f"git+file://{copy}"
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(copy)
    # It borrows this environment's torch, but not its rankwatch: .pth files are not followed in turn.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import rankwatch.hooks as h; print(h.__file__)", cwd="/").stdout.startswith(
        str(packages)
    )
    sources = {path.name for path in (ROOT / "hooks/rankwatch/hooks/taps/native").glob("*.*")}
    assert {path.name for path in (packages / "rankwatch/hooks/taps/native").glob("*.*")} == sources
    try:
        output = call(python.with_name("rankwatch"), "demo", cwd="/").stderr
    finally:
        if sidecar := describe(folder / "sidecar.sock"):
            os.kill(sidecar.pid, signal.SIGTERM)
    assert "Rank 2 called broadcast where 3 other ranks called all_reduce." in output
    assert "in save_best" in output
