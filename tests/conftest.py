import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest

from support.cluster import Cluster
from support.conformance import run_on_both_taps
from support.forks import ForkServer
from support.pairwise import leave_out_repeats
from support.ranks import QUIET_TORCH, Ranks
from support.sidecar import SidecarProcess
from support.turns import Turns
from support.wiretap import Wiretap

for name in [name for name in os.environ if name.startswith("RANKWATCH")]:
    del os.environ[name]
os.environ["RANKWATCH_CACHE_DIR"] = str(Path(__file__).parents[1] / ".tools" / "cache")
# gRPC's fork handler can hang a test that starts a process with `preexec_fn`. It reads this at its first use.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
grpc.insecure_channel("unix:unused").close()
del os.environ["GRPC_ENABLE_FORK_SUPPORT"]


def pytest_addoption(parser):
    parser.addoption("--tap", choices=["python", "native"], default="python", help="of tests that run on one")
    parser.addoption("--full-matrix", action="store_true", help="every combination, and not only every pair")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Turns())


@pytest.hookimpl(trylast=True)  # after -k, which may ask for one combination
def pytest_collection_modifyitems(config, items):
    if not config.getoption("full_matrix"):
        leave_out_repeats(config, items)


@pytest.fixture(scope="session")
def native_tap():
    if not shutil.which("c++") and not os.environ.get("CI"):
        pytest.skip("the native tap needs a C++ compiler")
    command = [sys.executable, "-m", "rankwatch.cli", "build-tap"]
    return Path(
        subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split(": ")[-1].strip()
    )


@pytest.fixture
def tap(request):
    """Tests that are marked `both_taps` run once on each."""
    name = getattr(request, "param", request.config.getoption("tap"))
    if name == "native":
        request.getfixturevalue("native_tap")
    return name


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_taps") and "tap" in metafunc.fixturenames:
        metafunc.parametrize("tap", ["python", "native"], indirect=True)


@pytest.fixture
def folder(monkeypatch, tap):
    """Short enough for a socket's path. No test reaches a default socket or port."""
    path = Path(tempfile.mkdtemp(prefix="rw-"))
    monkeypatch.setenv("RANKWATCH_SOCKET", str(path / "sidecar.sock"))
    monkeypatch.setenv("RANKWATCH_STATE_DIR", str(path / "state"))
    monkeypatch.setenv("RANKWATCH_HTTP", "127.0.0.1:0")
    monkeypatch.setenv("RANKWATCH_PEER_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("RANKWATCH_TAP", tap)
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def unstarted_sidecar(folder):
    process = SidecarProcess(folder)
    yield process
    process.stop()
    assert "Traceback" not in process.log, process.log


@pytest.fixture
def sidecar(unstarted_sidecar):
    return unstarted_sidecar.start()


@pytest.fixture(scope="session")
def fork_server():
    process = ForkServer("trainer", QUIET_TORCH)
    yield process
    process.close()


@pytest.fixture
def start(fork_server, folder, tap):
    """Starts real ranks: `start("faults.absent", size=4)`."""
    started = []

    def start_ranks(program, size=3, socket=None, own=None, **env):
        home = folder / f"job{len(started)}"
        env = {"RANKWATCH_TAP": tap, **env}
        started.append(Ranks(fork_server, home, socket or folder / "sidecar.sock", program, size, env, own))
        return started[-1]

    yield start_ranks
    for ranks in started:
        ranks.close()


@pytest.fixture
def on_both(native_tap, start, folder):
    """Runs a job on each tap at once. Gives one rank's operations once they agree, and both jobs."""
    with contextlib.ExitStack() as stack:
        yield functools.partial(run_on_both_taps, stack, start, folder)


@pytest.fixture
def wiretap(folder):
    listener = Wiretap(folder / "sidecar.sock")
    yield listener
    listener.server.stop(None).wait()


@pytest.fixture
def cluster(folder, start):
    hosts = Cluster(folder, start)
    yield hosts
    hosts.close()
