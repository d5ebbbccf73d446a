"""Looks at a trainer's state and Python stacks without pausing it. Never reads variables."""

from __future__ import annotations

import contextlib
import linecache
import queue
from collections.abc import Callable, Sequence

import psutil

from rankwatch.client.relay.siblings import find_sibling
from rankwatch.client.relay.stacks import NoStacks, ask_trainer, jobs_threads, py_spy_stacks, trainers_answer
from rankwatch.client.relay.thread_stacks import thread_stack
from rankwatch.client.relay.threads import start_thread
from rankwatch.client.relay.trainer import Trainer
from rankwatch.common.limits import (
    MAX_NAME_CHARS,
    MAX_THREADS_PER_INSPECTION,
    MAX_WORKER_STACKS,
)
from rankwatch.common.text import printable
from rankwatch.proto.ring import Ring
from rankwatch.proto.v1.process_pb2 import Frame, Inspection, RaisedException, Worker

MAX_WAITING_REQUESTS = 16
MAX_WORKERS_READ = 32

# What torch calls a DataLoader's worker, and the function that it runs.
_WORKER_NAME, _WORKER_LOOP = "pt_data_worker", "_worker_loop"
_CPU_SAMPLE_SECONDS = 0.1
_TRAINER_STACKS_SECONDS = 0.6

Reply = Callable[[Inspection], None]


class Inspector:
    """Works on a thread of its own, since a hung file system can hold up reading a source line."""

    def __init__(self, ring: Ring, trainer: Trainer, rank: int) -> None:
        self._ring = ring
        self._trainer = trainer
        self._rank = rank
        self._requests: queue.Queue[tuple[int, Reply]] = queue.Queue(MAX_WAITING_REQUESTS)
        start_thread("rankwatch-look", self._serve)

    def ask(self, rank: int, reply: Reply) -> None:
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait((rank, reply))

    def _serve(self) -> None:
        while True:
            rank, reply = self._requests.get()
            inspection = Inspection(rank=rank, oom_kills=self._trainer.oom_kills())
            try:
                self._fill(inspection)
            except (psutil.Error, NoStacks) as error:
                reason = "its process is gone" if isinstance(error, psutil.NoSuchProcess) else str(error)
                inspection.stack_problem = printable(reason, 2 * MAX_NAME_CHARS)
            reply(inspection)

    def _fill(self, inspection: Inspection) -> None:
        own = inspection.rank == self._rank
        process = psutil.Process(self._trainer.pid) if own else find_sibling(inspection.rank)
        if process is None:
            raise NoStacks("no process of that rank was found on this host")
        inspection.pid = process.pid
        request = ask_trainer(self._ring) if own else 0
        inspection.cpu_percent = process.cpu_percent(_CPU_SAMPLE_SECONDS)
        inspection.state = process.status()
        try:
            threads, inspection.stack_source = py_spy_stacks(process.pid), "py-spy"
            answer = trainers_answer(self._ring, request, 0) if own else {}
        except NoStacks as error:
            answer = trainers_answer(self._ring, request, _TRAINER_STACKS_SECONDS) if own else {}
            threads = answer.get("threads", [])
            if not threads:
                nor = "nor can the trainer read its own" if answer else "nor does the trainer answer"
                raise NoStacks(f"{error}; {nor}" if own else str(error)) from error
            inspection.stack_source = "trainer"
            inspection.stack_problem = printable(str(error), 2 * MAX_NAME_CHARS)
        if answer.get("handling"):
            inspection.handling.CopyFrom(RaisedException(**answer["handling"]))
        linecache.clearcache()
        theirs = jobs_threads(threads, process.pid)
        inspection.threads.extend(map(thread_stack, theirs[:MAX_THREADS_PER_INSPECTION]))
        if inspection.stack_source == "py-spy":
            inspection.workers.extend(_workers(process))


def _workers(trainer: psutil.Process) -> list[Worker]:
    alike: dict[object, Worker] = {}
    for process in [each for each in trainer.children(recursive=True) if _is_worker(each)][:MAX_WORKERS_READ]:
        with contextlib.suppress(NoStacks):
            stacks = (thread_stack(thread).frames for thread in py_spy_stacks(process.pid))
            for stack in stacks:
                if (loop := _place_in(stack, _WORKER_LOOP)) is not None:
                    # What lies beyond the loop is a fork's copy of the trainer's stack.
                    own = stack[: loop + 1]
                    waits = loop > 0 and own[loop - 1].file.endswith("/multiprocessing/queues.py")
                    key = () if waits else tuple((frame.file, frame.line) for frame in own)
                    alike.setdefault(key, Worker(frames=own, waits_for_work=waits)).pids.append(process.pid)
    return sorted(alike.values(), key=lambda worker: worker.waits_for_work)[:MAX_WORKER_STACKS]


def _is_worker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == _WORKER_NAME
    return False


def _place_in(stack: Sequence[Frame], function: str) -> int | None:
    return next((index for index, frame in enumerate(stack) if frame.function == function), None)
