"""Samples when the training thread waits for input, with py-spy and without pausing the trainer.

The ranks of a host take turns of a second, and share one budget of CPU time.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import subprocess
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rankwatch.client.relay.stacks import NoStacks, find_py_spy
from rankwatch.client.relay.threads import start_thread
from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable
from rankwatch.proto import ring as layout
from rankwatch.proto.ring import Ring
from rankwatch.proto.v1.ingest_pb2 import Batch
from rankwatch.proto.v1.step_split_pb2 import SampledTime

SWITCH = "RANKWATCH_INPUT_SAMPLING"
MAX_UNSENT_TIMES = 1_024
MAX_TRACE_BYTES = 16 * 1024 * 1024

# Of one core, for a whole host. What it starts with gives a short job its answer.
_FIRST_CPU_SECONDS, _CPU_SHARE = 1.0, 0.004
_TURN_SECONDS = 1
# At random intervals, so that they keep no time with the steps.
_SAMPLES_PER_SECOND = 50
_PY_SPY_SECONDS, _EXIT_SECONDS = 5.0, 0.5
_MAX_FAILURES = 5  # in a row
_STEPPING_SECONDS = 600.0
_WORKER_NAME = "pt_data_worker"
_MAX_CHILDREN = 256
# Not a framework's wrapper, which also copies the batch to the GPU, and so waits for earlier kernels.
_LOADER = re.compile(
    r"/torch/utils/data/dataloader\.py$|/(?:site|dist)-packages/"
    r"(?:torchdata/|webdataset/|datasets/iterable_dataset\.py|nvidia/dali/plugin/|ray/data/iterator\.py)"
)
_FROM_WORKERS = "_get_data"  # the function in which a DataLoader waits for its workers
_TRAINING = re.compile(r"/torch/(?:autograd|optim)/")
_MAIN_THREAD = ": MainThread"


class Denied(NoStacks):
    """For good. Each further try would leave a line in the kernel's log."""


class Recording(NamedTuple):
    began_ns: int
    events: list[dict[str, Any]]  # in the Trace Event format: a frame is entered or left


class _State(NamedTuple):
    awaits_input: bool
    awaits_workers: bool


class InputSampler:
    def __init__(self, pid: int, ring: Ring, rank: int, local_ranks: Sequence[int]) -> None:
        self._pid = pid
        self._recorder = Recorder(pid)
        self._words = ring.words
        sharing = sorted({rank, *local_ranks})
        self._place, self._places = sharing.index(rank), len(sharing)
        self._unsent: deque[SampledTime] = deque(maxlen=MAX_UNSENT_TIMES)
        self._training = Counter[int]()  # by thread, how often it was seen in a backward pass or an optimizer
        self._has_loader = self._has_started = False
        self._problem = f"{SWITCH} is 0" if os.environ.get(SWITCH) == "0" else ""

    def add_to(self, batch: Batch) -> None:
        if batch.optimizer_steps and not (self._has_started or self._problem):
            self._has_started = True
            start_thread("rankwatch-input", self._sample)
        if self._problem and batch.HasField("usage"):  # again and again, since a new stream stands alone
            batch.step_samples.problem = self._problem
        while self._unsent:
            batch.step_samples.times.append(self._unsent.popleft())
            batch.step_samples.has_loader = self._has_loader

    def close(self) -> None:
        self._recorder.close()

    def _sample(self) -> None:
        failures = 0
        for _ in self._turns():
            try:
                times = list(sampled_times(self._recorder.record(), self._training))
            except (NoStacks, KeyError, TypeError) as error:  # the last two from another py-spy's format
                failures += 1
                if isinstance(error, Denied) or failures >= _MAX_FAILURES:
                    why = str(error) if isinstance(error, NoStacks) else "py-spy's trace cannot be read"
                    self._problem = printable(why, MAX_NAME_CHARS)
                    return
            else:
                failures = 0
                is_seen = self._has_loader or any(each.awaits_input for each in times)
                self._has_loader = is_seen or _has_workers(self._pid)
                self._unsent.extend(times)

    def _turns(self) -> Iterator[None]:
        """This rank's, while it trains and has CPU time to spend."""
        credit = most = _FIRST_CPU_SECONDS / self._places
        cycle, steps = _TURN_SECONDS * self._places, 0
        stepped_at = time.monotonic()
        while True:
            time.sleep((self._place * _TURN_SECONDS - time.monotonic()) % cycle)
            credit = min(credit + _CPU_SHARE * _TURN_SECONDS, most)
            if steps != self._words[layout.OPTIMIZER_STEPS]:
                steps, stepped_at = self._words[layout.OPTIMIZER_STEPS], time.monotonic()
            if credit > 0 and time.monotonic() - stepped_at < _STEPPING_SECONDS:
                before = cpu_seconds()
                yield
                credit -= cpu_seconds() - before


class Recorder:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._starting = threading.Lock()
        self._running: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def record(self) -> Recording:
        """One turn."""
        try:
            with open(os.memfd_create("rankwatch-samples"), "rb") as trace:
                began_ns = time.monotonic_ns()
                with self._start(trace.fileno()) as py_spy:
                    try:
                        complaint = py_spy.communicate(timeout=_PY_SPY_SECONDS)[1].decode(errors="replace")
                    finally:
                        py_spy.kill()
                if py_spy.returncode == 0:
                    text = trace.read(MAX_TRACE_BYTES).decode(errors="replace")
                    return Recording(began_ns, list(json.loads(text)))
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise NoStacks(f"py-spy failed: {type(error).__name__}") from error
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            raise Denied("ptrace is denied")
        raise NoStacks(f"py-spy failed: {complaint.strip().partition(chr(10))[0]}")

    def close(self) -> None:
        """A py-spy that outlived its relay would become the child of a trainer that is PID 1."""
        with self._starting:
            self._is_closed = True
        if self._running:
            self._running.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._running.wait(_EXIT_SECONDS)

    def _start(self, output: int) -> subprocess.Popen[bytes]:
        if not (program := find_py_spy()):
            raise Denied("py-spy is not installed")
        options = "record --nonblocking --idle --threads --nolineno --full-filenames --format chrometrace"
        options += f" --rate {_SAMPLES_PER_SECOND} --duration {_TURN_SECONDS}"
        options += f" --pid {self._pid} --output /proc/self/fd/{output}"
        with self._starting:
            if self._is_closed:
                raise Denied("the rank has ended")
            self._running = subprocess.Popen(
                [program, *options.split()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[output],
            )
            return self._running


def sampled_times(recording: Recording, training: Counter[int]) -> Iterator[SampledTime]:
    """Each sample holds until the next. A thread that only fetches ahead holds nobody up."""
    entered = [each for each in recording.events if each["ph"] == "B"]
    training.update(each["tid"] for each in entered if _TRAINING.search(each["args"]["filename"]))
    main = [each["tid"] for each in entered if each["name"].endswith(_MAIN_THREAD)]
    for thread in [thread for thread, _ in training.most_common(1)] or main[:1]:
        own = (each for each in recording.events if each["tid"] == thread)
        for since, until, state in _stretches(own):
            since_ns, until_ns = (recording.began_ns + 1_000 * each for each in (since, until))
            yield SampledTime(since_ns=since_ns, until_ns=until_ns, **state._asdict())


def _stretches(events: Iterable[dict[str, Any]]) -> list[tuple[int, int, _State]]:
    """In microseconds."""
    found: list[tuple[int, int, _State]] = []
    loaders, queues, at = 0, 0, None
    for event in events:
        if at is not None and event["ts"] > at:
            state = _State(loaders > 0, queues > 0)
            since = found.pop()[0] if found and found[-1][2] == state else at
            found.append((since, event["ts"], state))
        at = event["ts"]
        if _LOADER.search(event["args"]["filename"]):
            change = 1 if event["ph"] == "B" else -1
            loaders += change
            queues += change * event["name"].endswith(_FROM_WORKERS)
    return found


def _has_workers(pid: int) -> bool:
    """A loader whose workers keep up is hardly ever on the stack."""
    with contextlib.suppress(OSError):
        listings = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for each in listings for child in each.read_text().split()][:_MAX_CHILDREN]
        return any(
            Path(f"/proc/{each}/comm").read_bytes().strip() == _WORKER_NAME.encode() for each in children
        )
    return False


def cpu_seconds() -> float:
    """Of this thread, and of the programs that the process has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime
