"""Puts the stand-in where torch has NCCL and CUDA, as far as the hooks can tell."""

import contextlib
import os
import sys
import threading
from datetime import timedelta

import kit
import torch
import torch.distributed as dist

sys.path.append(os.environ["STANDIN"])
import standin

DEVICE = "privateuseone"
# What changes from one release of torch to the next: the backend's name, and a Work for synchronous calls.
FLAVOURS = {"2.6": ("nccl", False), "2.8": ("nccl", True), "nccl2": ("nccl2", False)}


class CUDAGraph:
    capturing = False

    def capture_begin(self):
        CUDAGraph.capturing = True
        standin.capture(True)

    def capture_end(self):
        CUDAGraph.capturing = False
        standin.capture(False)


class Event:
    """Aborts the job on any use that could harm a real one."""

    def __init__(self, enable_timing):
        self._native, self._thread = standin.Event(), threading.get_ident()

    def record(self, stream):
        self._check()
        self._native.record()

    def query(self):
        self._check()
        return self._native.nanoseconds() > 0

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return (end._native.nanoseconds() - self._native.nanoseconds()) / 1e6

    def _check(self):
        if CUDAGraph.capturing or threading.get_ident() != self._thread:
            os.abort()


def _stand_in_for_cuda():
    torch.cuda.CUDAGraph, torch.cuda.Event = CUDAGraph, Event
    torch.cuda.is_current_stream_capturing = lambda: CUDAGraph.capturing
    torch.cuda.current_stream = torch.cuda.Stream = lambda device: None
    torch.cuda.stream = contextlib.nullcontext


def _make_backend(options, _):
    file = kit.FOLDER / f"meeting-{options.group_id}"
    return standin.Backend(str(file), options.group_rank, options.group_size, options.timeout)


def on_device(timeout=600, recorder=True, abort_after_ms=1000):
    def wrap(program):
        @kit.initialises_itself
        def initialised(rank):
            standin.configure(*FLAVOURS[os.environ.get("FLAVOUR", "2.8")], recorder, abort_after_ms)
            torch._C._distributed_c10d._dump_nccl_trace_json = standin.status_json
            _stand_in_for_cuda()
            dist.Backend.register_backend("standin", _make_backend, extended_api=True, devices=[DEVICE])
            dist.init_process_group(f"cpu:gloo,{DEVICE}:standin", timeout=timedelta(seconds=timeout))
            program(rank)
            standin.synchronize()
            kit.pause("end")

        return initialised

    return wrap


def tensor(elements=8):
    return standin.device_tensor(elements)


def all_reduce(times=1, **options):
    for _ in range(times):
        work = dist.all_reduce(tensor(), **options)
    return work


def warm_up():
    all_reduce(3)
    standin.synchronize()
    kit.line_up("warm")


def exchange(send_to=None, receive_from=None):
    calls = (dist.isend, send_to), (dist.irecv, receive_from)
    batch = [dist.P2POp(call, tensor(), peer) for call, peer in calls if peer is not None]
    if hasattr(torch._C._distributed_c10d.Backend, "supports_coalescing"):
        works = dist.batch_isend_irecv(batch)
    else:  # it coalesces only on CUDA before torch 2.7
        with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True) as manager:
            for each in batch:
                each.op(each.tensor, each.peer)
        works = manager.works
    for work in works:
        work.wait()
