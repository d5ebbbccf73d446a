"""How a test's ranks keep in step with each other and with the test, without communicating."""

import contextlib
import json
import os
import threading
import time
from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(os.environ["JOB_FOLDER"])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# torch 2.6 deadlocks if a Gloo thread frees a tensor while its group is being destroyed.
_kept = deque(maxlen=8)


def initialises_itself(program):
    program.joins = False
    return program


def reach(point):
    (FOLDER / f"{point}.{RANK}").touch()


def line_up(point):
    reach(point)
    while len(list(FOLDER.glob(f"{point}.*"))) < SIZE:
        time.sleep(0.01)


def allowed(point):
    return (FOLDER / f"allow-{point}").exists()


def pause(point):
    reach(point)
    while not allowed(point):
        time.sleep(0.01)


def report(result):
    (FOLDER / f"result-{RANK}.json").write_text(json.dumps(result))


def all_reduce(times=1, **options):
    for _ in range(times):
        _kept.append(torch.ones(8))
        dist.all_reduce(_kept[-1], **options)


def warm_up():
    all_reduce(3)
    line_up("warm")


def train_until(point):
    """All ranks stop at the same step. Returns the number of collectives."""
    steps, stop = 0, torch.zeros(1)
    while not stop:
        stop = torch.tensor([float(allowed(point))])
        dist.all_reduce(stop)
        steps += 1
        time.sleep(0.005)
    return steps


def let_gloo_settle():
    """On torch 2.6, waits until no other thread can run, since its Gloo threads have no names."""
    if torch.__version__ >= "2.7":
        return
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            # Reading releases the GIL, which wakes a thread that needs it to free a tensor.
            while "State:\tR" in Path(f"/proc/self/task/{thread}/status").read_text():
                time.sleep(0.001)


def hang():
    time.sleep(600)


def own_group(*memberships):
    groups = [dist.new_group(members) for members in memberships]
    return next(group for group, members in zip(groups, memberships, strict=True) if RANK in members)
