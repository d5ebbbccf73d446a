"""Jobs whose GPU reports a fault through the fake NVML."""

import os
import signal
from pathlib import Path

import kit
from gpu import all_reduce, on_gpu, settle


@on_gpu()
def killed_by_an_xid(rank):
    settle()
    kit.pause("listening")
    if rank == 1:
        with Path(os.environ["FAKE_NVML_DIR"], "gpu1.xids").open("a") as xids:
            print(79, file=xids, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    all_reduce()


@on_gpu()
def one_stays_away(rank):
    settle()
    kit.pause("listening")
    if rank == 1:
        kit.hang()
    all_reduce()
