"""As `conformance`, on the stand-in for NCCL."""

import itertools
import time

import kit
import torch
import torch.distributed as dist
from conformance import in_rounds
from device import DEVICE, all_reduce, exchange, on_device, standin, tensor


def _settle():
    """For the watchdog, and for the hooks after it."""
    standin.synchronize()
    time.sleep(1)


@on_device()
def collectives(rank):
    def one_round(last):
        standin.compute(0.6 * last)
        all_reduce(2)
        all_reduce(async_op=True).wait()
        dist.broadcast(tensor(3), 1)
        if last:
            _settle()

    in_rounds(one_round)


@on_device()
def sizes_change(rank):
    sizes = itertools.count(1)

    def one_round(last):
        dist.broadcast(tensor(next(sizes)), 1)
        if last:
            _settle()

    in_rounds(one_round)


@on_device()
def batches_and_graphs(rank):
    """One line's calls are now plain, now coalesced and now captured."""
    graph = torch.cuda.CUDAGraph()

    def one_round(last):
        for manner in ("plain", "coalesced", "captured"):
            if manner == "coalesced":
                dist.group.WORLD._start_coalescing(torch.device(DEVICE))
            elif manner == "captured":
                graph.capture_begin()
            dist.broadcast(tensor(), 0, async_op=True)
            if manner == "coalesced":
                dist.group.WORLD._end_coalescing(torch.device(DEVICE))
            elif manner == "captured":
                graph.capture_end()
        exchange(1 - rank, 1 - rank)
        if last:
            _settle()

    in_rounds(one_round)


def _fails(how, **options):
    @on_device(timeout=3, abort_after_ms=60_000)
    def program(rank):
        def one_round(last):
            if last:
                _settle()
                how(rank)
            all_reduce(**options)
            if last:
                kit.pause("failed")

        in_rounds(one_round)

    return program


def _stall(rank):
    standin.compute(600)


def _break_network(rank):
    _stall(rank)
    standin.break_network()


times_out = _fails(_stall)
times_out_with_a_work = _fails(_stall, async_op=True)
network_breaks = _fails(_break_network)
network_breaks_with_a_work = _fails(_break_network, async_op=True)
