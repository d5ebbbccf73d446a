"""Samples the stacks of a rank while it makes no calls, and tells the sidecar of such lulls."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from rankwatch.client.relay import stacks
from rankwatch.client.relay.calls import CallClock
from rankwatch.client.relay.loops import Place, is_a_plain_sleep
from rankwatch.client.relay.motion import Motion, cpu_use
from rankwatch.client.relay.thread_stacks import sampled_frames
from rankwatch.client.relay.threads import start_thread
from rankwatch.proto.ring import Ring
from rankwatch.proto.v1 import ingest_pb2 as ingest

SHORTEST_SECONDS = 1.0
MAX_UNSENT_SAMPLES = 8

# A sample takes some 20 ms of a core. They thin out as a lull lasts, and more so while the rank rests.
_SHARE_OF_THE_LULL = 0.1
_LEAST_GAP_SECONDS, _GAP_AT_WORK_SECONDS, _GAP_AT_REST_SECONDS = 0.4, 2.0, 10.0
# A job that has lulls in every step soon uses these up, and then gets one in each gap at work.
_SPARE_SAMPLES = 30
_ANSWER_SECONDS = 10.0
_UNWATCHED_SECONDS = 3.0
# How deep below a waiting loop a sample can fall, as in `Path.exists`.
_FRAMES_OF_A_QUESTION = 8


@dataclass(eq=False)
class Lull:
    since_ns: int
    until_ns: int = 0
    samples: deque[ingest.StackSample] = field(default_factory=lambda: deque(maxlen=MAX_UNSENT_SAMPLES))
    motion: Motion | None = None  # while it is busy with no other sign of work
    busy_at: float = 0.0
    asleep_ns: int = 0  # of the latest sample, if that found the main thread in a call of `sleep`


class LullWatcher:
    """Samples from a thread of its own, since a hung file system can hold up reading the source."""

    def __init__(self, pid: int, ring: Ring, since_ns: int) -> None:
        self.calls = CallClock(since_ns)
        self.lull: Lull | None = None
        self._pid = pid
        self._ring = ring
        self._taken_at = 0.0
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._py_spy_serves = True

    def take(self, batch: ingest.Batch, now_ns: int) -> None:
        first_move_ns, calls, self._taken_at = self.calls.take(batch, now_ns), self.calls, now_ns / 1e9
        is_quiet = batch.complete_until_ns - calls.moved_ns >= SHORTEST_SECONDS * 1e9
        if self.lull and (first_move_ns or calls.is_blocked):
            self.lull.until_ns, self.lull = first_move_ns or self.lull.since_ns, None
        elif not (self.lull or calls.is_blocked) and is_quiet:
            self.lull = Lull(calls.moved_ns)
        if self.lull and not self._wanted.is_set():
            with contextlib.suppress(RuntimeError):  # no more threads
                self._thread = self._thread or start_thread("rankwatch-lulls", self._watch)
            self._wanted.set()

    def _watch(self) -> None:
        spare, sampled_at = float(_SPARE_SAMPLES), 0.0
        while self._wanted.wait():
            now, lull = time.monotonic(), self.lull
            if lull is None or now - self._taken_at > _UNWATCHED_SECONDS:
                self._wanted.clear()
                continue
            left = min(spare + (now - sampled_at) / _GAP_AT_WORK_SECONDS, _SPARE_SAMPLES) - 1
            longest = _GAP_AT_WORK_SECONDS if lull.busy_at > sampled_at else _GAP_AT_REST_SECONDS
            if left >= 0 and now - sampled_at >= min(
                _SHARE_OF_THE_LULL * (now - lull.since_ns / 1e9), longest
            ):
                spare, sampled_at = left, now
                with contextlib.suppress(OSError, stacks.NoStacks):  # it is gone, or one call holds the GIL
                    self._sample(lull)
            time.sleep(_LEAST_GAP_SECONDS)

    def _sample(self, lull: Lull) -> None:
        time_ns, threads = time.monotonic_ns(), stacks.jobs_threads(self._threads(), self._pid)
        threads.sort(key=lambda thread: thread.get("thread_name") != self.calls.thread)
        places = [_place(frame) for thread in threads for frame in thread["frames"][:1]]
        frames = sampled_frames(threads[0]) if threads else []
        if motion := lull.motion:
            callers = list(map(_place, threads[0]["frames"][1:_FRAMES_OF_A_QUESTION])) if threads else []
            motion.add_look(places, cpu_use(self._pid), time.monotonic(), callers)
        if frames:
            is_asleep = self.calls.thread == "MainThread" and is_a_plain_sleep(
                Place(frames[0].file, frames[0].line), frames[0].source
            )
            lull.asleep_ns = time_ns if is_asleep else 0
            awaits_gpu = bool(motion and motion.awaits_gpu)
            lull.samples.append(ingest.StackSample(time_ns=time_ns, frames=frames, awaits_gpu=awaits_gpu))

    def _threads(self) -> stacks.Threads:
        if self._py_spy_serves:
            try:
                return stacks.py_spy_stacks(self._pid)
            except stacks.Denied:  # each such try leaves a line in the kernel's log
                self._py_spy_serves = False
            except stacks.NoStacks:
                pass
        answer = stacks.trainers_answer(self._ring, stacks.ask_trainer(self._ring), _ANSWER_SECONDS)
        if not answer:
            raise stacks.NoStacks
        return list(answer["threads"])


class LullWriter:
    """For one stream."""

    def __init__(self, watcher: LullWatcher) -> None:
        self._watcher = watcher
        self._told: Lull | None = None
        self._sampled_ns = 0

    def add_to(self, batch: ingest.Batch, now_ns: int) -> None:
        self._watcher.take(batch, now_ns)
        if (lull := self._told or self._watcher.lull) is None:
            return
        new = [each for each in lull.samples.copy() if each.time_ns > self._sampled_ns]
        if new or lull.until_ns or lull is not self._told:
            batch.lull.CopyFrom(ingest.Lull(since_ns=lull.since_ns, until_ns=lull.until_ns, samples=new))
            self._sampled_ns = new[-1].time_ns if new else self._sampled_ns
        self._told = None if lull.until_ns else lull


def _place(frame: dict[str, Any]) -> Place:
    return Place(frame["filename"], frame["line"] or 0)
