"""Building the native tap, and what serves when there is none."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.sidecar import RANKWATCH, rankwatch
from support.waiting import until


class Cache:
    """An empty one, and a compiler that takes no time: it hands out a copy of a real build."""

    def __init__(self, folder, built):
        self.path, self.calls, self._built = folder / "cache", folder / "calls", built
        self.library = self.path / "taps" / built.parent.name / built.name
        self.compiler = folder / "compiler"
        self.compile_by(f'cp {built} "$output"')

    def compile_by(self, action):
        lines = "#!/bin/bash", 'output="${@: -1}"', "[[ $output = *.so ]] || exit 0", f"echo >> {self.calls}"
        self.compiler.write_text("\n".join([*lines, action, ""]))
        self.compiler.chmod(0o755)

    def fill(self, name=None):
        folder = self.library.parent.with_name(name or self.library.parent.name)
        folder.mkdir(parents=True, mode=0o755)
        folder.parent.chmod(0o755)
        shutil.copy(self._built, folder)

    @property
    def builds(self):
        return len(self.calls.read_text()) if self.calls.exists() else 0


@pytest.fixture
def cache(folder, native_tap, monkeypatch):
    made = Cache(folder, native_tap)
    monkeypatch.setenv("RANKWATCH_CACHE_DIR", str(made.path))
    monkeypatch.setenv("RANKWATCH_TAP", "auto")
    monkeypatch.setenv("CXX", str(made.compiler))
    return made


def doctor_on_the_tap():
    (check,) = (
        each
        for each in json.loads(rankwatch("doctor", "--json").stdout)["checks"]
        if each["subject"] == "tap"
    )
    return check["state"], check["text"]


def train(start, sidecar, cache, tap="auto"):
    """Which tap a trainer gets, and its warnings. It is watched either way, and builds nothing."""
    builds = cache.builds
    env = {"RANKWATCH_CACHE_DIR": str(cache.path), "RANKWATCH_TAP": tap, "CXX": str(cache.compiler)}
    ranks = start("healthy.trains", size=1, **env).reach("warm")
    native = "rankwatch_tap" in Path(f"/proc/{ranks.pids[0]}/maps").read_text()
    until(lambda: sidecar.by_rank("last_finished_sequence").get(0, 0) > 30, "the trainer's collectives")
    status = " ".join(rankwatch("status").stdout.split())
    assert ("The Python tap serves rank 0" in status and "microseconds" in status) != native
    ranks.allow("end")
    ranks.succeed()
    assert cache.builds == builds
    return "native" if native else "python", ranks.warnings(0)


def test_builds_that_begin_together_compile_once(cache, sidecar, start):
    builders = [
        subprocess.Popen([*RANKWATCH, "build-tap"], stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    assert {(each.communicate()[0], each.wait()) for each in builders} == {
        (f"The native tap is ready: {cache.library}\n", 0)
    }
    assert cache.builds == 1 and doctor_on_the_tap() == ("ok", f"native, from {cache.library.parent}")
    assert train(start, sidecar, cache) == ("native", [])


def test_run_builds_it_on_first_use_and_does_not_wait(cache, sidecar, folder, native_tap):
    cache.compile_by(
        f'until [ -e {folder}/go ] || [ ! -e {folder} ]; do sleep 0.05; done; cp {native_tap} "$output"'
    )
    first = rankwatch("run", sys.executable, "-c", "")
    assert first.returncode == 0 and "in the background" in first.stderr and not cache.library.exists()
    (folder / "go").touch()
    until(cache.library.exists, "the build", 120)
    assert "background" not in rankwatch("run", sys.executable, "-c", "").stderr and cache.builds == 1


@pytest.mark.parametrize(
    ("action", "reason", "logged"),
    [
        ("echo no such header >&2; exit 1", "the compiler failed", "no such header"),
        ('echo rubbish > "$output"', "it failed its trial", "ImportError"),
    ],
)
def test_a_build_that_fails_is_explained_and_not_repeated(cache, sidecar, action, reason, logged):
    cache.compile_by(action)
    done = rankwatch("build-tap")
    log = cache.library.with_name("failure.txt")
    assert (done.returncode, done.stderr.splitlines()[-1].split(": ")[-1]) == (1, f"{reason}; see {log}")
    assert logged in log.read_text() and not cache.library.exists()
    assert doctor_on_the_tap()[0] == "note" and reason in doctor_on_the_tap()[1]
    assert "background" not in rankwatch("run", sys.executable, "-c", "").stderr


def test_without_a_compiler_the_python_tap_serves(cache, sidecar, start):
    cache.compiler.unlink()
    assert "no C++ compiler" in doctor_on_the_tap()[1] and "microseconds" in doctor_on_the_tap()[1]
    assert "background" not in rankwatch("run", sys.executable, "-c", "").stderr
    assert train(start, sidecar, cache) == ("python", [])
    done = rankwatch("build-tap")
    assert done.returncode == 1 and "no C++ compiler" in done.stderr


def _stale(cache):
    cache.fill("cpython-311-x86_64-linux-gnu-0123456789abcdef")


def _open_to_all(cache):
    cache.fill()
    cache.library.parent.chmod(0o777)


@pytest.mark.parametrize(
    ("spoil", "reason"), [(_stale, "are stale"), (_open_to_all, "other users can write")]
)
def test_a_build_that_is_not_to_be_trusted_is_not_loaded(cache, sidecar, start, spoil, reason):
    spoil(cache)
    assert "Python tap serves" in doctor_on_the_tap()[1] and reason in doctor_on_the_tap()[1]
    tap, (warning,) = train(start, sidecar, cache, "native")
    assert tap == "python" and reason in warning


def test_a_damaged_build_costs_one_warning(cache, sidecar, start):
    cache.fill()
    cache.library.write_text("rubbish")
    tap, (warning,) = train(start, sidecar, cache)
    assert tap == "python" and "does not load" in warning


def test_the_python_tap_can_be_asked_for(cache, sidecar, start):
    cache.fill()
    assert train(start, sidecar, cache, "python") == ("python", [])
