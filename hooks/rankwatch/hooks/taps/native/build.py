"""Compiles the native tap, as a process of its own: `python -m rankwatch.hooks.taps.native.build`.

Exits with 0 once the tap is there, or else prints the reason on one line.
"""

from __future__ import annotations

import fcntl
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rankwatch.common.switch import SWITCH_VARIABLE
from rankwatch.hooks.taps.native.cache import (
    MODULE,
    NO_COMPILER,
    SOURCES,
    Build,
    compiler,
    current_build,
    definitions,
)

MAX_BUILDS_KEPT = 16
MAX_LOG_CHARS = 200_000

_STEP_SECONDS = 1_800


class BuildFailed(Exception):
    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


def build(target: Build, *, wait: bool) -> None:
    """Without `wait`, leaves the work to another process that is at it."""
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, a failed step would seem to pass
    target.make_folder()
    with open(target.folder / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return
        if target.library.exists():
            return
        for left_over in target.folder.glob("building-*"):
            shutil.rmtree(left_over, ignore_errors=True)
        try:
            # Trainers take no lock, so the library appears whole and tried, or not at all.
            with tempfile.TemporaryDirectory(prefix="building-", dir=target.folder) as folder:
                _compile_and_try(Path(folder, target.library.name)).replace(target.library)
        except BuildFailed as error:
            reason = f"{error}; see {target.failure}" if error.output else str(error)
            target.failure.write_text(f"{reason}\n{error.output[:MAX_LOG_CHARS]}")
            raise BuildFailed(reason) from None
        target.failure.unlink(missing_ok=True)
    by_age = sorted(target.folder.parent.glob("*/lock"), key=lambda path: path.stat().st_mtime)
    for old in by_age[:-MAX_BUILDS_KEPT]:
        shutil.rmtree(old.parent, ignore_errors=True)


def _compile_and_try(library: Path) -> Path:
    command = compiler()
    if command is None:
        raise BuildFailed(NO_COMPILER)
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildFailed(f"Python's headers are not in {python_headers}: install python3-dev")
    frames = library.with_name("frames.o")
    command += ["-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-isystem{python_headers}"]
    _run("the compiler failed", *command, "-xc", "-c", SOURCES / "frames.c", "-o", frames)
    command += [f"-D{name}={value}" for name, value in definitions().items()]
    _run(
        "the compiler failed",
        *command,
        "-shared",
        SOURCES / "tap.cpp",
        frames,
        *_torch_flags(),
        "-o",
        library,
    )
    os.environ.pop(SWITCH_VARIABLE, None)  # the trial is no job to be watched
    _run("it failed its trial", sys.executable, "-m", "rankwatch.hooks.taps.native.trial", library)
    return library


def _torch_flags() -> list[str]:
    """Not from torch.utils.cpp_extension, which needs setuptools and ninja."""
    import torch

    home = Path(torch.__file__).parent
    headers = [home / "include", home / "include/torch/csrc/api/include"]
    # conda keeps torch's dependencies in the environment, and leaves pybind11 out.
    if not (home / "include/pybind11").exists():
        pybind11 = importlib.util.find_spec("pybind11")
        headers += [Path(pybind11.origin).with_name("include")] if pybind11 and pybind11.origin else []
        headers.append(Path(sys.prefix, "include"))
        if not any((folder / "pybind11").exists() for folder in headers):
            raise BuildFailed(
                "this torch comes without pybind11's headers: install the pybind11 it was built with"
            )
    standard = re.search(r"-std=c\+\+\d+", (home / "utils/cpp_extension.py").read_text())
    flags = [standard[0] if standard else "-std=c++20", *(f"-isystem{folder}" for folder in headers)]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):  # pybind11 shares types only where these agree
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):
            flags.append(f'-DPYBIND11_{name}="{value}"')
    # No rpath: the trainer has loaded these before it loads the tap.
    return [*flags, f"-L{home / 'lib'}", f"-L{sys.prefix}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def _run(failure: str, *command: object) -> None:
    words = list(map(str, command))
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=_STEP_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildFailed(failure, str(error)) from None
    if done.returncode:
        raise BuildFailed(failure, f"{shlex.join(words)}\nexit status {done.returncode}\n{done.stderr}")


def main() -> None:
    in_background = "--background" in sys.argv
    target = current_build()
    if target is None:
        sys.exit(f"torch is not installed for {sys.executable}")
    if in_background:
        os.nice(19)
    try:
        build(target, wait=not in_background)
    except BuildFailed as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"cannot write {MODULE} in {target.folder}: {error.strerror}")


if __name__ == "__main__":
    main()
