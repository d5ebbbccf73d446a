"""Every NCCL and CUDA name that the hooks use exists."""

import json

import pytest
import torch
import torch.distributed as dist

from rankwatch.hooks.backends import cuda_runtime, nccl
from rankwatch.hooks.compat import torch_internals
from support.gpus import BACKENDS


@pytest.mark.skipif(torch.__version__ < "2.14", reason="NCCL2 came with torch 2.14")
def test_the_backends_have_what_is_read_from_them():
    assert hasattr(dist.ProcessGroupNCCL, "uid") == ("nccl" in BACKENDS)
    assert dist.ProcessGroupNCCL.Options()._timeout.total_seconds() > 0
    for name in ("options", "get_error", "name", "_get_sequence_number_for_group"):
        assert hasattr(dist.ProcessGroupNCCL, name) and hasattr(dist.ProcessGroupNCCL2, name), name


def test_every_nccl_backend_is_known_by_its_name():
    assert {name for name in dist.Backend.backend_list if "nccl" in name} - {"nccl-legacy"} <= set(
        nccl.BACKEND_NAMES
    )


@pytest.mark.skipif(torch.__version__ < "2.7", reason="groups keep their error from torch 2.7")
def test_the_error_numbers_mean_what_we_take_them_to():
    c10d = torch._C._distributed_c10d
    assert [int(getattr(c10d.ErrorType, name)) for name in ("TIMEOUT", "COMM_ERROR", "REMOTE_ERROR")] == [
        1,
        2,
        3,
    ]
    assert [int(getattr(c10d.WorkResult, name)) for name in ("SUCCESS", "TIMEOUT", "COMM_ERROR")] == [0, 1, 2]


def test_the_status_dump_answers_without_a_gpu():
    assert json.loads(torch_internals.nccl_status_json())["pg_status"] == {}
    assert not torch.cuda.is_initialized()


def test_what_is_wrapped_or_called_exists():
    assert {torch_internals.START_COALESCING, torch_internals.END_COALESCING} <= set(vars(dist.ProcessGroup))
    assert all(
        {"capture_begin", "capture_end", "replay"} <= set(vars(each))
        for each in torch_internals.graph_classes()
    )
    assert {"get_future_result", "get_future", "wait"} <= set(vars(dist.Work))
    assert torch_internals.backend_methods("abort") and torch_internals.symmetric_memory_entries()
    assert torch_internals.backend_methods(*torch_internals.SHUTDOWN_METHODS)
    assert {"uuid", "name"} <= set(dir(torch._C._CudaDeviceProperties))
    assert torch_internals.stream_getter() and cuda_runtime.runtime()
