"""A process that has imported torch once, and forks a fresh trainer for each request on its stdin.

Importing torch takes seconds, which every rank of every test would otherwise pay. A forked trainer runs its
script as `__main__` and leaves through the interpreter's usual exit.
"""

import gc
import json
import os
import runpy
import signal
import sys

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401


def serve():
    """Returns only in a trainer, with its request."""
    statuses = {}
    for line in sys.stdin:
        request = json.loads(line)
        if "argv" in request:
            if (answer := os.fork()) == 0:
                return request
            statuses[answer] = None
        else:
            pid = request["pid"]
            if statuses[pid] is None:
                if "signal" in request:
                    (os.killpg if request["group"] else os.kill)(pid, request["signal"])
                elif (waited := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[pid] = os.waitstatus_to_exitcode(waited[1])
            answer = statuses[pid]
        print(json.dumps(answer), flush=True)
    for pid, status in statuses.items():
        if status is None:
            os.kill(pid, signal.SIGKILL)
    os._exit(0)


def become_trainer(request):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(request["env"])
    if "FRESH_INTERPRETER" in os.environ:  # /proc shows only the environment that a process began with
        command = [*os.environ.get("INSIDE", "").split(), sys.executable, *request["argv"]]
        os.execvp(command[0], command)
    sys.argv = request["argv"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    from rankwatch.hooks import autoload

    autoload()
    runpy.run_path(sys.argv[0], run_name="__main__")


# Otherwise each trainer's collector walks and copies all of torch, which takes a second at every exit.
gc.freeze()
become_trainer(serve())
