"""Jobs on the stand-in for NCCL. Where there is a fault, it is rank 1's."""

import gc
import weakref

import kit
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from device import DEVICE, all_reduce, exchange, on_device, standin, tensor, warm_up

from rankwatch.hooks import identity


def _hang(rank):
    pair = kit.own_group([0, 1], [2])
    warm_up()
    if rank == 1:
        kit.hang()
    for _ in range(50):
        if rank == 0:
            all_reduce(group=pair)
        all_reduce()


hangs = on_device()(_hang)
times_out = on_device(timeout=4)(_hang)
aborts_at_once = on_device(timeout=4, abort_after_ms=0)(_hang)


@on_device()
def mismatches(rank):
    warm_up()
    dist.all_reduce(tensor(9 if rank == 1 else 8))
    all_reduce(20)


@on_device()
def loses_a_device(rank):
    warm_up()
    if rank == 1:
        standin.lose_device()
    dist.broadcast(tensor(), 0)
    all_reduce(5)


@on_device()
def nothing_finishes(rank):
    warm_up()
    standin.compute(600)
    all_reduce(5)


@on_device(abort_after_ms=60_000)
def network_breaks(rank):
    warm_up()
    kit.pause("break")
    standin.compute(600)
    standin.break_network()
    all_reduce()


@on_device()
def aborts_its_group(rank):
    warm_up()
    if rank == 1:
        kit.hang()
    all_reduce()
    kit.pause("abort") if rank == 0 else kit.hang()
    dist.group.WORLD.abort()


@on_device()
def ring_stalls(rank):
    """Rank 2 sends to a rank that is there, and receives from one that is not, in one batch."""
    warm_up()
    if rank == 1:
        kit.hang()
    exchange((rank + 1) % kit.SIZE, (rank - 1) % kit.SIZE)
    all_reduce()


@on_device()
def shares_a_gpu(rank):
    identity.gpu = lambda device: {"device": str(device), "uuid": f"GPU-{max(rank, 1)}", "name": "Stand-in"}
    standin.compute(600)
    all_reduce()


def _behind_a_long_kernel(rank):
    all_reduce(3)
    standin.synchronize()
    kit.pause("enqueue")
    if rank == 0:
        kit.pause("arrive")
    all_reduce()
    all_reduce(async_op=True).wait()
    with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True):
        dist.broadcast(tensor(), 0)
        dist.broadcast(tensor(), 1)
    kit.reach("arrive")


ends_when_finished = on_device()(_behind_a_long_kernel)
without_recorder = on_device(recorder=False)(_behind_a_long_kernel)


@on_device()
def runs_ahead(rank):
    """The hosts enqueue four seconds of work at once, so operations stay pending past the threshold."""
    pair = kit.own_group([0, 1], [2])
    for _ in range(100):
        standin.compute(0.04)
        all_reduce(group=pair)
        all_reduce()


@on_device()
def pipelines(rank):
    early = dist.irecv(tensor(), 0) if rank == 2 else None
    for _ in range(40):
        if rank > 0:
            exchange(receive_from=rank - 1)
        standin.compute(0.03)
        if rank < 2:
            exchange(send_to=rank + 1, receive_from=2 if rank == 0 else None)
        else:
            dist.send(tensor(), 0)
        all_reduce()
    standin.synchronize()
    if rank == 0:
        dist.send(tensor(), 2)
    if early:
        early.wait()
    all_reduce(async_op=True)


@on_device()
def messages_overwrite_the_status(rank):
    """Message 9 retires while collective 4 has not, and later message 10 retires after it."""
    warm_up()
    peer = 1 - rank
    for _ in range(9):
        (dist.send if rank == 0 else dist.recv)(tensor(), peer)
    if rank == 1:
        kit.pause("arrive")
    all_reduce()
    (dist.send if rank == 0 else dist.recv)(tensor(), peer)
    kit.reach("arrive")


@on_device()
def saves_in_the_background(rank):
    saving = dcp.async_save({"weights": torch.ones(64)}, checkpoint_id=kit.FOLDER / "saved")
    for _ in range(30):
        standin.compute(0.01 * (rank + 1))
        all_reduce()
        standin.synchronize()
    saving.result()


@on_device()
def captures_a_graph(rank):
    warm_up()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    all_reduce(async_op=True).wait()
    all_reduce(1 + rank)
    graph.capture_end()
    all_reduce(2, async_op=True)


@on_device()
def holds_no_tensor(rank):
    warm_up()
    standin.compute(600)
    reduced, sent = tensor(), tensor()
    dist.all_reduce(reduced, async_op=True)
    (dist.send if rank == 0 else dist.recv)(sent, 1 - rank)
    references = weakref.ref(reduced), weakref.ref(sent)
    del reduced, sent
    gc.collect()
    kit.report([reference() is None for reference in references])
    kit.reach("reported")


@on_device()
def a_message_and_a_collective_share_a_number(rank):
    """On rank 0 alone, so that its peers see the end of a collective that it cannot."""
    warm_up()
    if rank == 0:
        for peer in (1, 2, 1, 2):
            dist.send(tensor(), peer)
    else:
        dist.recv(tensor(), 0)
        dist.recv(tensor(), 0)
    standin.synchronize()
    kit.pause("collective")
    all_reduce()


@on_device()
def one_slow_device(rank):
    """Rank 1's kernels take 30 ms longer. The hosts run ten steps ahead, and never see it."""
    pairs = [kit.own_group([0, 1], [2, 3]), kit.own_group([0, 2], [1, 3])]
    stop = torch.zeros(1)
    steps = 0
    while not stop:
        for _ in range(10):
            standin.compute(0.08 if rank == 1 else 0.05)
            all_reduce(group=pairs[0])
            all_reduce(group=pairs[1], async_op=True).wait()
        standin.synchronize()
        steps += 10
        stop = torch.tensor([float(kit.allowed("end"))])
        dist.all_reduce(stop)
    kit.report(steps)
