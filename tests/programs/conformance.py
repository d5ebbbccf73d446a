"""Jobs that make each call several times from one place, since the native tap leaves a new one to Python.

Each reports how many calls, batches and replays Python recorded in its last round.
"""

import contextlib
import functools
import itertools
import os
import signal
import threading
import time
import weakref
from datetime import timedelta

import kit
import torch
import torch.distributed as dist
from torch import ones

from rankwatch.hooks.taps.checkpoints import _Checkpoint
from rankwatch.hooks.taps.run import TrainerRun

ROUNDS = 3
# Python rewrites a function's bytecode as it warms up, which can give a call a new address once.
_WARM_UP_ROUNDS = 12


def in_rounds(one_round, rounds=_WARM_UP_ROUNDS + ROUNDS):
    """`one_round` is told whether it is the last."""
    in_python = []

    def count(original):
        @functools.wraps(original)
        def counted(*args):
            in_python[-1] += 1
            return original(*args)

        counted.__code__ = counted.__code__.replace(co_filename=original.__code__.co_filename)  # no call site
        setattr(TrainerRun, original.__name__, counted)

    for entry in (TrainerRun.start, TrainerRun.begin_batch, TrainerRun.begin_replay):
        count(entry)
    for number in range(rounds):
        in_python.append(0)
        one_round(number == rounds - 1)
    kit.report(in_python[-1])
    kit.line_up("done")


def every_operation(rank):
    pair = dist.new_group([1, 2])
    optimizer = torch.optim.SGD([ones(1, requires_grad=True)])

    def one_round(last):
        dist.all_reduce(ones(2, 3, dtype=torch.int64), op=dist.ReduceOp.MAX)
        dist.broadcast(ones(4), src=2)
        dist.reduce(ones(5), dst=1)
        dist.all_gather([ones(2) for _ in range(3)], ones(2))
        dist.all_gather_into_tensor(ones(9), ones(3))
        dist.reduce_scatter_tensor(ones(4), ones(12))
        dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None, dst=0)
        dist.scatter(ones(7), [ones(7) for _ in range(3)] if rank == 1 else None, src=1)
        dist.all_to_all_single(ones(3 * (rank + 1), 2), ones(6, 2), [rank + 1] * 3, [1, 2, 3])
        dist.barrier()
        dist.monitored_barrier()
        if rank == 1:
            dist.send(ones(3), 2, tag=9)
            dist.recv(ones(1))
        elif rank == 2:
            dist.recv(ones(3), 1, tag=9)
            dist.send(ones(1), 1)
        if rank > 0:
            dist.broadcast(ones(1), src=2, group=pair)
        optimizer.step()

    in_rounds(one_round)


def sizes_change(rank):
    """Gloo refuses two of these in the last round, which shows their signatures all the same."""
    rounds, world = itertools.count(1), dist.group.WORLD

    def one_round(last):
        n = next(rounds)
        rows = [n, 0, 2 * n]
        for call in (
            lambda: dist.all_reduce(ones(n, 3, dtype=torch.int64), op=dist.ReduceOp.MAX),
            lambda: world.allreduce_coalesced([ones(n), ones(2)]).wait(),
            lambda: dist.broadcast(ones(n - 1), src=2),
            lambda: dist.all_gather([ones(n) for _ in range(3)], ones(n)),
            lambda: dist.all_gather([ones(n), ones(n + last), ones(n)], ones(n)),
            lambda: world.allgather_coalesced(
                [[ones(n), ones(1)] for _ in range(3)], [ones(n), ones(1)]
            ).wait(),
            lambda: dist.all_gather_into_tensor(ones(3 * n), ones(n)),
            lambda: dist.reduce_scatter_tensor(ones(n), ones(3 * n)),
            lambda: dist.scatter(ones(n), [ones(n) for _ in range(3)] if rank == 1 else None, src=1),
            lambda: dist.all_to_all_single(ones(3 * n, 2), ones(3 * n, 2)),
            lambda: dist.all_to_all_single(
                ones(3 * rows[rank], 2, n), ones(3 * n, 2, n), [rows[rank]] * 3, rows
            ),
            lambda: dist.all_to_all_single(ones(3 * n), ones(3 * n), [n] * 3, [-1 if last else n, n, n]),
            lambda: dist.all_to_all([ones(n) for _ in range(3)], [ones(n) for _ in range(3)]),
            lambda: rank < 2 and (dist.send if rank else dist.recv)(ones(n), 1 - rank),
        ):
            with contextlib.suppress(RuntimeError, ValueError):
                call()

    in_rounds(one_round)


def one_thing_differs(rank):
    """From one line, and from lines that pass the same."""
    other = dist.new_group()

    def helper():
        dist.all_reduce(ones(1))

    def one_round(last):
        for tensor, options in [
            (ones(4), {}),
            (ones(5), {}),
            (ones(4, dtype=torch.int32), {}),
            (ones(4), {"op": dist.ReduceOp.MIN}),
            (ones(4), {"group": other}),
        ]:
            dist.all_reduce(tensor, **options)
        for root in (0, 1):
            dist.broadcast(ones(1), root)
        for rows in ([1, 3], [3, 1]):
            dist.all_to_all_single(ones(2 * rows[rank]), ones(4), [rows[rank]] * 2, rows)
        for tag in (1, 2):
            (dist.send if rank else dist.recv)(ones(1), 1 - rank, tag=tag)
        helper()
        helper()

    in_rounds(one_round)


def threads_come_and_go(rank):
    def calls():
        for _ in range(3):
            dist.all_reduce(ones(1))

    for number in range(15):
        thread = threading.Thread(target=calls, name=f"saver-{number}")
        thread.start()
        thread.join()
    kit.line_up("done")


def code_comes_and_goes(rank):
    """Each function is freed before the next is made, very likely in its place."""
    for number in range(40):
        source = "\n" * number + "for _ in range(3): dist.all_reduce(ones(1))"
        exec(compile(source, "generated.py", "exec"), {"dist": dist, "ones": ones})
    kit.line_up("done")


def groups_come_and_go(rank):
    tensor = ones(1)  # kept, since torch 2.6 can hang if it frees a tensor while it destroys a group
    for _ in range(15):
        group = dist.new_group()
        for _ in range(3):
            dist.all_reduce(tensor, group=group)
        dist.destroy_process_group(group)
        del group
    kit.line_up("done")


def unwaited(rank):
    def one_round(last):
        tensor = ones(8)
        reference = weakref.ref(tensor)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        while reference() is not None:
            time.sleep(0.005)

    in_rounds(one_round)


def waits_late_and_long(rank):
    def one_round(last):
        if rank == 1 and last:
            time.sleep(1.5)
        handle = (dist.isend if rank else dist.irecv)(ones(1), 1 - rank)
        if rank == 0 and last:
            time.sleep(0.7)
        handle.wait()

    in_rounds(one_round)


def is_refused(rank):
    def one_round(last):
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather_into_tensor(ones(1), ones(8))
        dist.barrier()

    in_rounds(one_round)


def _times_out(call):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=3))

        def one_round(last):
            if rank == 0 or not last:
                with contextlib.suppress(RuntimeError):
                    call(rank, group)

        in_rounds(one_round)

    return program


times_out_in_wait = _times_out(lambda rank, group: dist.all_reduce(ones(1), group=group))
times_out_in_a_receive = _times_out(
    lambda rank, group: (dist.send if rank else dist.recv)(ones(1), 1 - rank, group)
)
times_out_in_the_call = _times_out(lambda rank, group: dist.monitored_barrier(group, timedelta(seconds=3)))


def is_interrupted_in_a_wait(rank):
    """The handler runs as the wait returns, and the job goes on."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def one_round(last):
        if last:
            time.sleep(1.5) if rank else signal.setitimer(signal.ITIMER_REAL, 0.5)
        with contextlib.suppress(KeyboardInterrupt):
            dist.all_reduce(ones(1))

    in_rounds(one_round)


def saves_and_loads(rank):
    """One stack makes a call inside a checkpoint's phase, and outside."""
    import torch.distributed.checkpoint as dcp

    from rankwatch.hooks.lifecycle import HOOKS

    folder, checkpoints = os.environ["CHECKPOINT"] + os.environ["RANKWATCH_TAP"][0], HOOKS._tap._checkpoints

    def one_round(last):
        state = {"weights": ones(4)}
        dcp.save(state, checkpoint_id=folder)
        dcp.load(state, checkpoint_id=folder)
        checkpoints._by_thread[threading.get_ident()] = _Checkpoint("save")
        for phase in ("write", "finish", None):
            checkpoints._enter(phase) if phase else checkpoints._end(True)
            dist.all_reduce(ones(1))

    in_rounds(one_round)


def forks(rank):
    def one_round(last):
        work = dist.all_reduce(ones(1), async_op=True)
        work.wait()
        if (child := os.fork()) == 0:
            work.wait()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    in_rounds(one_round)


def never_repeats_a_size(rank):
    """Long enough for signatures to be forgotten and overwritten, while one call stays the same."""
    for elements in range(1, 15_000):
        dist.all_reduce(ones(elements))
        dist.broadcast(ones(1), 0)
        if elements % 5_000 == 0:
            kit.pause(f"read-{elements}")
    kit.line_up("done")
