"""As `conformance`, on NCCL."""

import contextlib
import itertools

import gpu
import kit
import torch
import torch.distributed as dist
from conformance import in_rounds
from gpu import FOR_EVER, STALL_SECONDS, all_reduce, compute, fake, on_gpu, settle, tensor

_NCCL_REMOTE_ERROR = 6


def _settled(one_round):
    in_rounds(lambda last: (one_round(last), last and settle()))


@on_gpu(warm=False)
def collectives(rank):
    def one_round(last):
        compute(0.6 * last)
        all_reduce(2)
        all_reduce(async_op=True).wait()
        dist.broadcast(tensor(3), 1)

    _settled(one_round)


@on_gpu(warm=False)
def sizes_change(rank):
    sizes = itertools.count(1)
    _settled(lambda last: dist.broadcast(tensor(next(sizes)), 1))


@on_gpu(warm=False)
def parts_become_uneven(rank):
    """Only in the last round, in which rank 1 is absent."""

    def one_round(last):
        if last:
            settle()
        if not (last and rank == 1):
            dist.all_gather([tensor(2), tensor(2 + last)], tensor(2))
        if last:
            settle() if rank == 1 else None
            kit.pause("last")

    in_rounds(one_round)


@on_gpu(warm=False)
def batches_and_graphs(rank):
    """One line's calls are now plain, now coalesced and now captured."""
    values = tensor()

    def one_round(last):
        coalescing = dist._coalescing_manager(device=gpu.device(), async_ops=True)
        for manner in (contextlib.nullcontext(), coalescing, torch.cuda.graph(torch.cuda.CUDAGraph())):
            with manner:
                work = dist.broadcast(values, 0, async_op=True)
                if manner is not coalescing:
                    work.wait()
        gpu.pass_around()

    _settled(one_round)


def _fails(how, **options):
    @on_gpu(warm=False, timeout=1.5 * STALL_SECONDS)
    def program(rank):
        def one_round(last):
            if last:
                settle()
                how()
            all_reduce(**options)
            if last:
                kit.pause("failed")

        in_rounds(one_round)

    return program


def _stall():
    if kit.RANK == 1:
        compute(FOR_EVER)


def _break_network():
    fake.fake_nccl_fail(_NCCL_REMOTE_ERROR)


times_out = _fails(_stall)
times_out_with_a_work = _fails(_stall, async_op=True)
network_breaks = _fails(_break_network)
network_breaks_with_a_work = _fails(_break_network, async_op=True)
