"""What the relay makes of py-spy's samples."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from rankwatch.client.relay import input_sampler
from rankwatch.client.relay.input_sampler import InputSampler, Recording, sampled_times
from rankwatch.proto import ring as layout
from rankwatch.proto.v1.ingest_pb2 import Batch
from support.ranks import PTRACE_DENIED
from support.waiting import until

PACKAGES = "/venv/lib/python3.11/site-packages/"
LOADER, BACKWARD = f"{PACKAGES}torch/utils/data/dataloader.py", f"{PACKAGES}torch/autograd/graph.py"
WRAPPER = f"{PACKAGES}accelerate/data_loader.py"


def thread(number, name, *frames):
    """Each frame is a file, and when it was entered and left. The thread is seen from 0 to 100."""
    events = [
        {"ph": phase, "ts": at, "tid": number, "name": f"thread ({number}): {name}" if not file else "f"}
        | {"args": {"filename": file}}
        for file, since, until in [("", 0, 100), *frames]
        for phase, at in (("B", since), ("E", until))
    ]
    return sorted(events, key=lambda each: each["ts"])


def waits(*threads, training=None):
    recording = Recording(0, [event for each in threads for event in each])
    times = list(sampled_times(recording, Counter() if training is None else training))
    assert sum(each.until_ns - each.since_ns for each in times) == 100_000
    return [(each.since_ns // 1_000, each.until_ns // 1_000) for each in times if each.awaits_input]


def test_a_loader_counts_under_a_wrapper_and_the_wrapper_does_not():
    frames = (WRAPPER, 10, 60), (LOADER, 10, 40), (LOADER, 20, 30), (LOADER, 80, 100)
    assert waits(thread(1, "MainThread", *frames)) == [(10, 40), (80, 100)]


def test_a_thread_that_fetches_ahead_holds_nobody_up():
    assert waits(thread(1, "MainThread"), thread(2, "Prefetch", (LOADER, 0, 100))) == []


def test_the_thread_that_was_seen_to_train_is_the_one_that_counts():
    training = Counter()
    assert waits(thread(1, "MainThread"), thread(2, "Loop", (BACKWARD, 0, 50)), training=training) == []
    assert waits(thread(1, "MainThread"), thread(2, "Loop", (LOADER, 0, 50)), training=training) == [(0, 50)]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        (PTRACE_DENIED, "ptrace is denied"),
        ({"RANKWATCH_INPUT_SAMPLING": "0"}, "RANKWATCH_INPUT_SAMPLING is 0"),
    ],
)
def test_a_rank_that_is_not_sampled_says_why(monkeypatch, variables, problem):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sampler = InputSampler(os.getpid(), SimpleNamespace(words={layout.OPTIMIZER_STEPS: 1}), 0, [0])

    def told():
        sampler.add_to(batch := Batch(optimizer_steps=1, usage={"cpu_seconds": 1}))
        return batch.step_samples.problem

    assert until(told, "the problem") == problem


def test_the_ranks_of_a_host_take_turns_within_one_budget(monkeypatch):
    clock = SimpleNamespace(now=0.5, cpu=0.0)

    def sleep(seconds):
        clock.now += seconds or 4  # a real clock has moved on, so the next turn is a whole round away

    monkeypatch.setattr(input_sampler, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(input_sampler, "cpu_seconds", lambda: clock.cpu)
    words = {layout.OPTIMIZER_STEPS: 0}
    for _ in InputSampler(1, SimpleNamespace(words=words), 6, [4, 5, 6, 7])._turns():
        assert clock.now % 4 == 2
        clock.now, clock.cpu = clock.now + 1, clock.cpu + 0.05
        words[layout.OPTIMIZER_STEPS] += 1
        if clock.now > 10_000:
            break
    assert 4 * clock.cpu == pytest.approx(1 + 0.004 * clock.now, rel=0.02)


def test_py_spy_does_not_outlive_its_relay(monkeypatch, tmp_path):
    program, started = tmp_path / "py-spy", tmp_path / "pid"
    program.write_text(f"#!/bin/sh\necho $$ > {started}\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("RANKWATCH_PY_SPY", str(program))
    sampler = InputSampler(os.getpid(), SimpleNamespace(words={layout.OPTIMIZER_STEPS: 1}), 0, [0])
    sampler.add_to(Batch(optimizer_steps=1))
    pid = int(until(lambda: started.exists() and started.read_text(), "py-spy to start"))
    sampler.close()
    assert not os.path.exists(f"/proc/{pid}")
