"""What a relay makes of real processes that make no calls."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from rankwatch.client.relay.calls import CallClock
from rankwatch.client.relay.lulls import LullWatcher
from rankwatch.client.relay.work import WorkMeter
from rankwatch.proto import ring
from rankwatch.proto.v1.ingest_pb2 import Batch

SAMPLES = 6
PRELUDE = (
    "import hashlib, os, pathlib, subprocess, sys, threading, time\n"
    "data, stop = bytes(2**22), threading.Event()\n"
)
CHILD = "subprocess.Popen([sys.executable, '-c', 'while True: pass'])"
THREAD = """
def go():
    while not stop.wait({rest}):
        until = time.monotonic() + 0.04
        while time.monotonic() < until: hashlib.sha256(data[:2**16])
threading.Thread(target=go).start()
"""
MONITOR, HELPER = THREAD.format(rest=0.16), THREAD.format(rest=0)


def works(folder, code):
    """Whether it is still seen at work after some samples of its stack."""
    (script := folder / "train.py").write_text(f"{PRELUDE}print(flush=True)\n{code}\n")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            watcher = LullWatcher(process.pid, ring.Ring(bytearray(ring.RING_BYTES)), time.monotonic_ns())
            meter, deadline = WorkMeter(psutil.Process(process.pid), watcher), time.monotonic() + 60
            while not (watcher.lull and len(watcher.lull.samples) >= SAMPLES):
                assert time.monotonic() < deadline
                watcher.take(Batch(complete_until_ns=time.monotonic_ns()), time.monotonic_ns())
                worked_ns = meter.worked_ns()
                time.sleep(0.4)
            return worked_ns > watcher.lull.samples[2].time_ns
        finally:
            for each in [*psutil.Process(process.pid).children(), process]:
                with contextlib.suppress(psutil.Error):
                    each.kill()


@pytest.mark.measures_time
@pytest.mark.parametrize(
    ("code", "is_work"),
    [
        ("while True: hashlib.sha256(data)", True),
        ("while True: os.getrandom(2**22)", False),
        ("while not stop.is_set(): pass", False),
        (f"{CHILD}.wait()", True),
        (f"{CHILD}\ntime.sleep(600)", False),
        (f"child = {CHILD}\nwhile child.poll() is None: time.sleep(600)", True),
        ("flag = pathlib.Path('/no/flag')\nwhile not flag.exists(): pass", False),
        (f"{MONITOR}\nstop.wait()", False),
        (f"{HELPER}\nstop.wait()", True),
    ],
)
def test_what_counts_as_work(tmp_path, code, is_work):
    assert works(tmp_path, code) == is_work


def batch_of(*events, steps=0):
    """Each is a lane, a kind, a time, and whether a side thread made the call."""
    batch = Batch(optimizer_steps=steps)
    for lane, kind, time_ns, is_aside in events:
        batch.signatures.add(id=1 + is_aside, op="OP_ALL_REDUCE", background=is_aside, thread="side")
        columns = {"lanes": lane, "kinds": kind, "times_ns": time_ns, "references": 1 + is_aside, "flags": 0}
        for name, value in columns.items():
            getattr(batch.events, name).append(value)
    return batch


def test_a_side_threads_calls_end_no_lull_unless_it_is_the_one_that_trains():
    clock, side = CallClock(1), batch_of((1, ring.START, 30, True), (1, ring.END, 40, True))
    assert clock.take(batch_of((0, ring.START, 10, False), (0, ring.END, 20, False)), 25) == 10
    assert (clock.take(side, 45), clock.moved_ns, clock.thread) == (0, 20, "MainThread")
    assert clock.take(batch_of(steps=1), 50) == 50
    under_ray = CallClock(1)
    assert (under_ray.take(side, 45), under_ray.moved_ns, under_ray.thread) == (30, 40, "side")
