"""What jobs on NCCL share. They run on real GPUs and on the fake one, whose kernels compute nothing."""

import ctypes
import functools
import os
import resource
import time
from datetime import timedelta

import kit
import torch
import torch.distributed as dist

STALL_SECONDS = float(os.environ["STALL_SECONDS"])
FOR_EVER = 600
fake = ctypes.CDLL(None)


def take_gpu(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if torch.cuda.device_count() < kit.SIZE:  # NCCL lets ranks share a GPU if it takes them for other hosts
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    _cycles_per_second()


def initialise(eager=False, timeout=FOR_EVER, with_gloo=False):
    backend = f"cpu:gloo,cuda:{os.environ['BACKEND']}" if with_gloo else os.environ["BACKEND"]
    dist.init_process_group(
        backend, timeout=timedelta(seconds=timeout), device_id=device() if eager else None
    )


def on_gpu(warm=True, **options):
    """With `warm`, three collectives finish before the program begins. Ranks meet the test at `end`."""

    def wrap(program):
        @kit.initialises_itself
        def initialised(rank):
            take_gpu(rank)
            kit.line_up("has_gpu")
            initialise(**options)
            if warm:
                warm_up()
            program(rank)
            torch.cuda.synchronize()
            kit.pause("end")

        return initialised

    return wrap


def device():
    return torch.device("cuda", torch.cuda.current_device())


def tensor(elements=8):
    """Not copied from the host, which would wait for the stream."""
    return torch.empty(elements, device="cuda")


def all_reduce(times=1, **options):
    for _ in range(times):
        work = dist.all_reduce(tensor(), **options)
    return work


def warm_up():
    all_reduce(3)
    torch.cuda.synchronize()
    kit.line_up("warm")


def settle():
    """Until the watchdog has retired all that was issued, and the hooks have seen that."""
    torch.cuda.synchronize()
    time.sleep(1.4 if "2" in dist.group.WORLD._get_backend(device()).name() else 0.4)


@functools.cache
def _cycles_per_second():
    if hasattr(fake, "fake_cuda_fail"):
        return 1e9
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    rates = []
    for _ in range(5):  # the fastest, since other ranks may have had the GPU meanwhile
        start.record()
        torch.cuda._sleep(2_000_000)
        end.record()
        end.synchronize()
        rates.append(2e9 / start.elapsed_time(end))
    return max(rates)


def compute(seconds):
    torch.cuda._sleep(int(seconds * _cycles_per_second()))


def exchange(send_to=None, receive_from=None, group=None):
    calls = (dist.isend, send_to), (dist.irecv, receive_from)
    batch = [dist.P2POp(call, tensor(), peer, group) for call, peer in calls if peer is not None]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def pass_around():
    exchange((kit.RANK + 1) % kit.SIZE, (kit.RANK - 1) % kit.SIZE)


def pass_around_functionally():
    peers = [(kit.RANK + 1) % kit.SIZE, (kit.RANK - 1) % kit.SIZE]
    functional = torch.ops._c10d_functional
    for each in functional.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], [tensor(), tensor()], "0"):
        functional.wait_tensor(each)


def uneven_all_gather():
    dist.all_gather([tensor(1 + rank) for rank in range(kit.SIZE)], tensor(1 + kit.RANK))


def uneven_reduce_scatter():
    dist.reduce_scatter(tensor(1 + kit.RANK), [tensor(1 + rank) for rank in range(kit.SIZE)])


def coalesced_broadcasts(async_ops=False):
    with dist._coalescing_manager(device=device(), async_ops=async_ops):
        dist.broadcast(tensor(), 0, async_op=async_ops)
        dist.broadcast(tensor(), 1, async_op=async_ops)


def coalesced_all_reduces(async_ops=False):
    with dist._coalescing_manager(device=device(), async_ops=async_ops):
        all_reduce(2)


class _AcceleratorGraph(torch._C._CUDAGraph):
    """Like torch's own, which lacks a CUDA implementation up to 2.16, it bypasses torch.cuda.CUDAGraph."""

    def capture_begin(self):
        super().capture_begin(pool=None, capture_error_mode="global")

    def capture_end(self):
        torch._C._CUDAGraph.capture_end(self)

    def replay(self):
        super().replay()


if os.environ.get("GRAPH") == "accelerator":
    torch.accelerator.Graph = _AcceleratorGraph


def capture(work):
    if os.environ.get("GRAPH") == "accelerator":
        graph = torch.accelerator.Graph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            work()
            graph.capture_end()
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
    return graph


def chosen():
    """The function of this module that the test has named."""
    return globals()[os.environ["CALL"]]
