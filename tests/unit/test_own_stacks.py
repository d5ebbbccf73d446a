"""The trainer's reading of its own threads, which needs no torch."""

import argparse
import ast
import contextlib
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import CodeType

import pytest

from rankwatch.common.limits import MAX_THREADS_PER_INSPECTION
from rankwatch.hooks.compat import python_internals
from rankwatch.hooks.process.exceptions import inert_text
from rankwatch.hooks.process.stacks import MAX_THREADS, look_at_threads
from rankwatch.hooks.process.threads import Thread
from support.waiting import until


def from_another_thread(function):
    results = []
    Thread("test", lambda: results.append(function())).join(60)
    return results[0]


@contextlib.contextmanager
def threads_in(count, function, **options):
    gate, arrived = queue.SimpleQueue(), []
    threads = [threading.Thread(target=function, args=(arrived, gate), **options) for _ in range(count)]
    for thread in threads:
        thread.start()
    until(lambda: len(arrived) == count, "the threads")
    try:
        yield threads
    finally:
        for _ in threads:
            gate.put(None)
        for thread in threads:
            thread.join()


def waits(arrived, gate):
    gate.get(arrived.append(True) or True)


class Nested:
    """Through a constructor, a generator, a call from C, and names of each width."""

    def __init__(self, *args):
        next(self.größe(args))

    def größe(self, args):
        yield list(map(self.读取, [args]))

    def 读取(self, args):
        waits(*args)


def test_a_stack_is_as_python_gives_it(monkeypatch):
    # Only the oldest threads are given whole, and earlier tests may have left many.
    monkeypatch.setattr("rankwatch.hooks.process.stacks.MAX_THREADS_PER_INSPECTION", MAX_THREADS)
    with threads_in(1, lambda *args: Nested(*args), name="loader") as (thread,):
        stacks, _ = from_another_thread(look_at_threads)
        expected = traceback.extract_stack(sys._current_frames()[thread.ident])
    (stack,) = [each["frames"] for each in stacks if each["thread_name"] == "loader"]
    assert stack == [{"filename": f.filename, "name": f.name, "line": f.lineno} for f in reversed(expected)]


def test_among_many_threads_the_main_one_is_first_and_the_last_has_its_place():
    with threads_in(300, waits), threads_in(1, lambda arrived, gate: gate.get(arrived.append(1) or True)):
        stacks, _ = from_another_thread(look_at_threads)
    assert stacks[0]["thread_name"] == "MainThread"
    assert 0 < sum(each["frames"][0]["name"] == "waits" for each in stacks) <= MAX_THREADS_PER_INSPECTION
    assert [frame["name"] for frame in stacks[-1]["frames"]] == ["<lambda>"]


def all_code(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_code(constant)


@pytest.mark.parametrize("module", [argparse, ast])
def test_lines_are_as_python_gives_them(module):
    for code in all_code(compile(Path(module.__file__).read_text(), "", "exec")):
        for start, end, line in code.co_lines():
            for offset in (start, end - 2) if line and end > start else ():
                assert python_internals.line_at(code.co_linetable, code.co_firstlineno, offset) == line


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="not the main thread")
def test_the_exception_that_the_main_thread_handles():
    assert from_another_thread(look_at_threads)[1] is None
    try:
        raise KeyError("lost shard")
    except KeyError as error:
        assert from_another_thread(look_at_threads)[1] is error
    assert from_another_thread(look_at_threads)[1] is None


@pytest.mark.parametrize(
    "field", ["thread_ident", "thread_exception", "frame_code", "code_name", "code_lines"]
)
@pytest.mark.parametrize("error", [-8, 2**40])
def test_a_python_with_another_layout_gives_nothing(monkeypatch, field, error):
    layout = python_internals.LAYOUT
    monkeypatch.setattr(
        python_internals, "LAYOUT", layout._replace(**{field: getattr(layout, field) + error})
    )
    assert from_another_thread(look_at_threads) == ([], None)


def test_an_exception_is_described_without_running_the_jobs_code():
    calls = []

    class Loud(Exception):
        def __str__(self):
            calls.append(self)
            return "loud"

        __repr__ = __str__

    errors = KeyError("shard"), OSError(2, "gone"), Loud("step", 7), ValueError("bad loss", Loud())
    assert list(map(inert_text, errors)) == ["'shard'", "[Errno 2] gone", "step, 7", "bad loss"]
    assert calls == []


def test_a_thread_of_the_hooks_takes_none_of_the_jobs_signals():
    blocked = from_another_thread(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []))
    assert {signal.SIGTERM, signal.SIGALRM} <= blocked and signal.SIGSEGV not in blocked
