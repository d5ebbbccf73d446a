"""One rank: `main.py MODULE.FUNCTION`, with the usual RANK and MASTER_ADDR set."""

import gc
import importlib
import os
import sys

if os.environ.get("GEVENT") == "before_torch":
    importlib.import_module("gevent.monkey").patch_all()

import kit
import torch.distributed as dist

if __name__ == "__main__":  # a process that is spawned from here imports this file again
    if not gc.get_freeze_count():  # as fork_server.py has done, so that an exit does not walk all of torch
        gc.freeze()
    module, function = sys.argv[1].split(".")
    program = getattr(importlib.import_module(module), function)
    kit.line_up("imported")
    if getattr(program, "joins", True):
        dist.init_process_group("gloo")
    program(int(os.environ["RANK"]))
    if dist.is_initialized():
        kit.let_gloo_settle()
        dist.destroy_process_group()
