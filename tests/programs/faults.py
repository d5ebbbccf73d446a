"""Jobs that go wrong. Unless a program says otherwise, rank 1 is at fault."""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import time
from datetime import timedelta

import kit
import torch
import torch.distributed as dist
from kit import all_reduce, hang, warm_up


def _only_rank_1(action):
    def program(rank):
        warm_up()
        if rank == 1:
            action()
        all_reduce()
        hang()

    return program


def _raise():
    raise ValueError("bad batch \x1b[31m<b>7</b>")


def _hang_in_clean_up():
    try:
        raise KeyError("lost shard")
    finally:
        hang()


def _hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def _collect_for_ever():
    gc.disable()  # or making these could take longer than the stall threshold
    cycles = [[] for _ in range(1_000_000)]
    while cycles:
        gc.collect()


def _compile_for_ever():
    torch.compile(lambda x: x + 1, backend=lambda *_: hang())(torch.ones(1))


class _Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        hang()


def _keep_a_secret():
    password = "".join(["hun", "ter2"])
    hang()
    return password


absent = _only_rank_1(_keep_a_secret)
late = _only_rank_1(lambda: kit.pause("late"))
sigkill = _only_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))
sigabrt = _only_rank_1(os.abort)
raises = _only_rank_1(_raise)
exits_early = _only_rank_1(lambda: exit(0))
hangs_in_clean_up = _only_rank_1(_hang_in_clean_up)
holds_the_gil = _only_rank_1(_hold_the_gil)
stopped = _only_rank_1(lambda: os.kill(os.getpid(), signal.SIGSTOP))
compiles = _only_rank_1(_compile_for_ever)
loads = _only_rank_1(lambda: next(iter(torch.utils.data.DataLoader(_Unreadable(), num_workers=1))))
broadcasts = _only_rank_1(lambda: dist.broadcast(torch.tensor([1]), src=0))
sends_too_much = _only_rank_1(lambda: dist.all_reduce(torch.ones(5000)))


def collects(rank):
    """That is work, which is waited for until half the timeout."""
    group = dist.new_group(timeout=timedelta(seconds=30))
    warm_up()
    if rank == 1:
        _collect_for_ever()
    all_reduce(group=group)


def wrong_reduction(rank):
    warm_up()
    all_reduce(op=dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)


def times_out(rank):
    group = dist.new_group(timeout=timedelta(seconds=3))
    warm_up()
    if rank == 1:
        hang()
    all_reduce(group=group)


def destroys_one_group(rank):
    group = dist.new_group()
    warm_up()
    if rank == 1:
        dist.destroy_process_group(group)
        hang()
    all_reduce(group=group)


def spreads(rank):
    tensor_group, data_group = kit.own_group([0, 1], [2, 3]), kit.own_group([0, 2], [1, 3])
    warm_up()
    if rank == 1:
        hang()
    all_reduce(group=tensor_group)
    all_reduce(group=data_group)


def reorders_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    warm_up()
    for group in groups[::-1] if rank == 1 else groups:
        all_reduce(group=group)


def wrong_tag(rank):
    warm_up()
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=4)
    elif rank == 1:
        dist.recv(torch.ones(1), 0, tag=5)
    dist.barrier()


@kit.initialises_itself
def never_joins(rank):
    if rank == 1:
        hang()
    dist.init_process_group("gloo")


def other_members(rank):
    warm_up()
    dist.new_group([1, 2] if rank == 1 else [0, 2])
    dist.barrier()


def wrong_splits(rank):
    expected = [1, 1, 2] if rank == 1 else [1, 1, 1]
    dist.all_to_all_single(torch.zeros(sum(expected)), torch.ones(3), expected, [1, 1, 1])


def skips_a_step(rank):
    """It keeps pairing, a batch ahead, and so reaches the barrier first."""
    layers = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    model = torch.nn.parallel.DistributedDataParallel(layers)
    for step in range(12):
        if (rank, step) != (1, 4):
            model(torch.ones(4)).sum().backward()
        optimizer.step()
    dist.barrier()


def dumps_after_a_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    all_reduce(3, group=group)
    if rank != 1:
        with contextlib.suppress(RuntimeError):
            all_reduce(group=group)
    kit.line_up("failed")
    (kit.FOLDER / "dumps").mkdir(exist_ok=True)
    (kit.FOLDER / "dumps" / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    kit.line_up("dumped")


def silent_mismatch_in_a_long_run(rank):
    warm_up()
    all_reduce(700)
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 1 else torch.float32))
    kit.train_until("end")


def stalls_when_told(rank):
    warm_up()
    kit.train_until("stall")
    if rank == 1:
        hang()
    all_reduce()


def mismatch_and_many_waits(rank):
    """Each wait follows a call from a new line, so that none is learnt."""
    kit.warm_up()
    dist.all_reduce(torch.ones(8), op=dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)
    all_reduce(200)
    for line in itertools.count():
        time.sleep(0.2)
        time.sleep(0.4 * (rank == 2))
        stop = torch.tensor([float(kit.allowed("end"))])
        exec(compile("\n" * line + "dist.all_reduce(stop)", "steps.py", "exec"))
        if stop:
            return


def waits_again_and_again(rank):
    for _ in range(3):
        all_reduce()
        time.sleep(5 * (rank == 1))
    all_reduce()


def remakes_groups_and_is_absent(rank):
    """It makes more groups, and lanes, than a rank may have at once."""
    value = torch.ones(1)
    for _ in range(1_100):
        group = dist.new_group()
        dist.all_reduce(value, group=group)
        for tag in range(3):
            (dist.recv if rank else dist.send)(value, 1 - rank, group, tag)
        dist.destroy_process_group(group)
    group = dist.new_group()
    kit.pause("made")
    kit.hang() if rank == 1 else dist.all_reduce(value, group=group)
