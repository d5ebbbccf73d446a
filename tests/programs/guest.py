"""A one-rank job that writes down what it can notice of its surroundings: `guest.py FUNCTION`."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import platform
import signal
import struct
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

EXIT_CODE = 7
libc = ctypes.CDLL(None)
values = torch.ones(8)


def train():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(3):
        dist.all_reduce(values)


def until_watched():
    """The test says when, so that the relay is at work for what follows."""
    Path("ready").touch()
    while not Path("go").exists():
        time.sleep(0.01)


def plain():
    closed = [fd for fd in range(3) if not os.path.exists(f"/proc/self/fd/{fd}")]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    train()
    until_watched()
    taken = [fd for fd in closed if "rankwatch" in os.path.realpath(f"/proc/self/fd/{fd}")]
    return (
        closed,
        taken,
        signal.getsignal(signal.SIGCHLD),
        sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    )


def prints():
    print("to stdout")
    print("to stderr", file=sys.stderr)
    return plain()


def catches_signals():
    caught = []
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda number, _: (caught.append(number), Path(f"caught-{number}").touch()))
    train()
    caught.clear()  # the SIGCHLD of the process that starts the relay
    Path(f"caught-{signal.SIGCHLD}").unlink(missing_ok=True)
    until_watched()
    return caught


def has_an_event_loop():
    """It gets its signals, and finds the wakeup descriptor as it left it."""

    async def catch():
        caught = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, caught.set)
        os.kill(os.getpid(), signal.SIGUSR1)
        await caught.wait()

    train()
    before = signal.set_wakeup_fd(-1)
    asyncio.run(catch())
    after = signal.set_wakeup_fd(-1)
    loop = asyncio.new_event_loop()
    loop.add_signal_handler(signal.SIGUSR2, loop.stop)
    until_watched()
    os.kill(os.getpid(), signal.SIGUSR2)
    loop.run_forever()
    return before, after


def lets_anyone_trace_it():
    """As UCX does. The setting has no getter, so a filter kills the process at any later try to change it."""
    set_ptracer, prctl = 0x59616D61, {"x86_64": 157, "aarch64": 167}[platform.machine()]
    libc.prctl(set_ptracer, ctypes.c_ulong(-1), 0, 0, 0)
    load, if_equal, answer, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (if_equal, 0, 3, prctl), (load, 0, 0, 16), (if_equal, 0, 1, set_ptracer)]
    steps += [(answer, 0, 0, kill), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, by_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    train()
    until_watched()
    time.sleep(0.5)  # two rounds of the polling thread's chores


def waits_for_all_children():
    train()
    until_watched()
    waits = (
        os.wait,
        lambda: os.waitpid(-1, 0),
        lambda: os.wait3(0),
        lambda: os.waitid(os.P_ALL, 0, os.WEXITED),
    )
    reaped = []
    for wait in waits:
        children = [os.posix_spawnp("sleep", ["sleep", each], os.environ) for each in ("0", "0.1")]
        with contextlib.suppress(ChildProcessError):
            while True:
                reaped.append(wait()[0] in children)
    return reaped


def is_a_subreaper():
    set_subreaper, get_subreaper, still = 36, 37, ctypes.c_int()
    libc.prctl(set_subreaper, 1, 0, 0, 0)
    reaped = waits_for_all_children()
    libc.prctl(get_subreaper, ctypes.byref(still), 0, 0, 0)
    return reaped, still.value


def initialises_often():
    """With the collector off. Gives the growth in descriptors and shared mappings."""
    gc.disable()
    counts = []
    for _ in range(4):
        train()
        until_watched()
        dist.all_reduce(values, async_op=True).wait()
        dist.destroy_process_group()
        counts.append((len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(" rw-s ")))
    return [last - first for first, last in zip(counts[0], counts[-1], strict=True)]


if __name__ == "__main__":
    Path("noticed.json").write_text(json.dumps(globals()[sys.argv[1]]()))
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(EXIT_CODE)
