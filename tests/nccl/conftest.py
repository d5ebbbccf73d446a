"""A test here that starts ranks runs on each tap and each NCCL backend, unless it says otherwise."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

from fakegpu import build
from support.cluster import Cluster
from support.forks import ForkServer
from support.gpus import BACKENDS, REAL_GPUS, STALL_SECONDS
from support.ranks import QUIET_TORCH

_fake_gpu = functools.cache(build.environment)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        metafunc.parametrize("backend", [name for name in BACKENDS if not only or name in only.args])
    if "tap" in metafunc.fixturenames and "on_both" not in metafunc.fixturenames:
        taps = ["python"] if metafunc.definition.get_closest_marker("one_tap") else ["python", "native"]
        metafunc.parametrize("tap", taps, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items):
    for item in (item for item in items if Path(__file__).parent in item.path.parents):
        item.add_marker("gpu")
        if not torch.distributed.is_nccl_available():
            item.add_marker(pytest.mark.skip("needs a CUDA build of torch: run scripts/test-nccl"))
        elif REAL_GPUS:
            item.add_marker("alone")
            if item.get_closest_marker("fake_gpu") or item.get_closest_marker("model_nccl"):
                item.add_marker(pytest.mark.skip("needs the fake GPU: set FAKE_GPU=1"))


@pytest.fixture
def gpu_environment(request):
    # After a timeout, torch waits four times this before it aborts. NCCL's RAS listens on a fixed port.
    variables = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "NCCL_RAS_ENABLE": "0"}
    is_model = bool(request.node.get_closest_marker("model_nccl"))
    return variables if REAL_GPUS else variables | _fake_gpu(is_model)


@pytest.fixture(scope="session")
def fork_server_with():
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda **env: stack.enter_context(contextlib.closing(ForkServer("trainer", QUIET_TORCH | env)))
        )


@pytest.fixture
def fork_server(fork_server_with, gpu_environment):
    return fork_server_with(**gpu_environment)


@pytest.fixture
def start(start, backend, folder):
    def on_gpus(program, **options):
        files = {"FAKE_NCCL_DIR": str(folder), "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dump_"}
        shared = {"BACKEND": BACKENDS[backend], "STALL_SECONDS": str(STALL_SECONDS), **files}
        started.append(start(program, **shared | options))
        return started[-1]

    started = []
    yield on_gpus
    for ranks in started:
        _end_without_leaving_shared_memory(ranks)


def _end_without_leaving_shared_memory(ranks):
    """NCCL removes a connection's file only once the peer has opened it, which an absent one never does."""
    paths = set()
    for pid, status in zip(ranks.pids, ranks.statuses(), strict=True):
        if status is None:
            paths.update(
                re.findall(r"/dev/shm/nccl-\w+$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
            )
    ranks.close()
    for path in paths:
        Path(path).unlink(missing_ok=True)


@pytest.fixture
def unstarted_sidecar(unstarted_sidecar):
    unstarted_sidecar.stall_after = f"{STALL_SECONDS}s"
    return unstarted_sidecar


@pytest.fixture
def cluster(folder, start):
    hosts = Cluster(folder, start, f"{STALL_SECONDS}s")
    yield hosts
    hosts.close()
