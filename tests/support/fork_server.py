"""A process that does slow imports once, and then forks for each request on its stdin.

As `fork_server.py trainer` it imports torch, and as `fork_server.py sidecar` the daemon. Each rank and each
sidecar of every test would otherwise pay for that. A forked process leaves through the interpreter's usual
exit.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys


def serve():
    """Returns only in a forked process, with its request."""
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


def detach(request):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = request["argv"]


def become_trainer(env):
    os.environ.update(env)
    if "FRESH_INTERPRETER" in os.environ:  # /proc shows only the environment that a process began with
        command = [*os.environ.get("INSIDE", "").split(), sys.executable, *sys.argv]
        os.execvp(command[0], command)
    sys.path[0] = os.path.dirname(sys.argv[0])
    from rankwatch.hooks import autoload

    autoload()
    runpy.run_path(sys.argv[0], run_name="__main__")


def become_sidecar(env):
    os.environ.clear()
    os.environ.update(env)
    runpy.run_module("rankwatch.cli", run_name="__main__")


become, modules = {
    "trainer": (become_trainer, ["torch._dynamo", "torch.distributed.fsdp"]),
    "sidecar": (become_sidecar, ["rankwatch.cli.commands.main", "rankwatch.daemon.serve.server"]),
}[sys.argv[1]]
for module in modules:
    importlib.import_module(module)
# Otherwise each process's collector walks and copies all of that, which takes a second at a trainer's exit.
gc.freeze()
request = serve()
detach(request)
become(request["env"])
