"""Says in words what a rank is doing, from its process state and the stack of one thread."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rankwatch.common.frames import call_site
from rankwatch.diagnosis.model.errands import COMPILING
from rankwatch.present.text import count, name_ranks, sentence
from rankwatch.present.wording.phrases import quote, subject
from rankwatch.proto.v1.process_pb2 import Frame, Inspection, ThreadStack
from rankwatch.proto.v1.query_pb2 import Stacks

_BUSY_PERCENT = 50.0
_PLACES_TOLD = 3


@dataclass(frozen=True)
class StackReading:
    """`words` follow "it", as in "it is compiling". The rest is for a rank that others wait for."""

    words: str
    points_at: str = "neither"
    advice: str = ""
    may_be_by_design: bool = True


_STOPPED = StackReading(
    "is stopped by a signal or a debugger",
    advice="Send it SIGCONT or detach the debugger, and it goes on.",
    may_be_by_design=False,
)
_IN_KERNEL = StackReading(
    "is blocked in the kernel", advice="Check the disks and network file systems of its host, and dmesg."
)
_COLLECTING = StackReading(
    "is collecting garbage", "code", "Call gc.freeze() after start-up, and collect on all ranks at once."
)
_AWAITS_WORKERS = StackReading(
    "is waiting for its DataLoader", advice="Look at the DataLoader's workers, and at the storage they read."
)
_TEARDOWN = StackReading(
    "is tearing down", "code", "Find out why it left its training loop before the others.", False
)

# By `file:function`, anywhere in the stack. The first match wins.
_BY_FRAME = (
    (r"/(pdb|bdb)\.py:", StackReading("is at a debugger's prompt", "code", "Remove the breakpoint.", False)),
    (
        r":destroy_process_group$|/threading\.py:_shutdown$|/multiprocessing/util\.py:_exit_function$",
        _TEARDOWN,
    ),
    (
        r"/torch/utils/data/dataloader\.py:(_try_get_data|_get_data|_shutdown_workers)$",
        _AWAITS_WORKERS,
    ),
    (
        r"/torch/utils/data/dataloader\.py:",
        StackReading("is in its DataLoader", advice="Check the dataset's code, and the storage it reads."),
    ),
    (
        COMPILING,
        StackReading("is compiling", "code", "If only this rank compiles, TORCH_LOGS=recompiles says why."),
    ),
    (
        r"/torch/serialization\.py:|/torch/distributed/checkpoint/",
        StackReading("is saving or loading a checkpoint", advice="Check the storage."),
    ),
    (
        r"/torch/cuda/(__init__|streams)\.py:synchronize$",
        StackReading(
            "is waiting for its GPU",
            advice="Look for a kernel that never ends, and check that GPU: dmesg for Xids, and dcgmi diag.",
        ),
    ),
    (r"/torch/distributed/distributed_c10d\.py:", StackReading("is in a call to torch.distributed")),
    (r"<frozen importlib\._bootstrap>:_find_and_load$", StackReading("is importing a module")),
)


def activity_of(inspection: Inspection, thread_name: str = "") -> StackReading | None:
    """Of the named thread if there is one, and of the main thread otherwise."""
    threads = [t for t in inspection.threads if t.name == thread_name] or inspection.threads
    thread = threads[0] if threads else ThreadStack()
    activity = _recognise(inspection, thread)
    if activity is None:
        return None
    words = activity.words
    if inspection.HasField("handling"):
        error = inspection.handling
        text = f"{error.type}: {quote(error.text)}" if error.text else error.type
        if activity.points_at == "code" and (activity is _TEARDOWN or not activity.advice):
            where = f" at {error.call_site}" if error.call_site else ""
            activity = StackReading(
                "", "code", f"Fix the {error.type}{where}, or let it end the process.", False
            )
            words = f"is tearing down after an exception ({text})"
        else:
            words += f" after an exception ({text})"
    if own := _own_site(thread.frames):
        words += f" at {own}"
    busy = (_own_site(each.frames) for each in inspection.workers if not each.waits_for_work)
    if activity is _AWAITS_WORKERS and (worker := next(filter(None, busy), "")):
        return StackReading(
            f"{words}, whose worker is at {worker}", advice=f"Check what the dataset reads at {worker}."
        )
    return replace(activity, words=words)


def site_of(frame: Frame) -> str:
    return call_site(frame.short_file or os.path.basename(frame.file), frame.line, frame.function)


def whereabouts(frames: Sequence[Frame]) -> str:
    """The user's innermost line, and the innermost function of a package that it has led to."""
    called = list(itertools.takewhile(lambda frame: frame.library, frames))
    inner = next((frame for frame in called if "-packages/" in frame.file), called[-1] if called else None)
    sites = [site_of(inner)] if inner else []
    return ", called from ".join(filter(None, [*sites, _own_site(frames)]))


def where_they_are(stacks: Stacks) -> str:
    """Most first, then the odd ones out."""
    groups = stacks.groups
    told = [
        f"{subject(group.ranks, 'is', 'are')} at {whereabouts(group.inspection.threads[0].frames)}"
        for group in groups[:_PLACES_TOLD]
    ]
    if len(groups) == 1 and len(groups[0].ranks) > 1 and not stacks.unanswered:
        return f"all are at {whereabouts(groups[0].inspection.threads[0].frames)}"
    rest = sum(len(group.ranks) for group in groups[_PLACES_TOLD:])
    return "; ".join(told + [f"{count(rest, 'more rank')} elsewhere"] * bool(rest))


def stacks_left_out(places: Sequence[Sequence[int]], unanswered: Sequence[int], why: str) -> Iterator[str]:
    """`places` has the ranks of each that is not shown."""
    if places:
        yield sentence(f"{name_ranks(itertools.chain(*places))} are at {count(len(places), 'more place')}")
    if unanswered:
        yield sentence(f"no stack came from {name_ranks(unanswered)}: {why or 'there was no answer'}")


def not_all_asked(asked: int, world_size: int, limit: int) -> str:
    some = f"{asked:,} of {count(world_size, 'rank')}"
    return f"{some} were asked: those that are watched and still there, up to {limit:,}."


def _own_site(frames: Sequence[Frame]) -> str:
    return next((site_of(frame) for frame in frames if not frame.library), "")


def _recognise(inspection: Inspection, thread: ThreadStack) -> StackReading | None:
    if inspection.state in ("stopped", "tracing-stop"):
        return _STOPPED
    if thread.frames and re.search(r"\bgc\.collect\(", thread.frames[0].source):
        return _COLLECTING
    places = [f"{frame.file}:{frame.function}" for frame in thread.frames]
    for pattern, activity in _BY_FRAME:
        if any(re.search(pattern, place) for place in places):
            return activity
    if inspection.state == "disk-sleep":
        return _IN_KERNEL
    return _by_cpu_use(inspection, thread) if thread.frames else None


def _by_cpu_use(inspection: Inspection, thread: ThreadStack) -> StackReading:
    if inspection.cpu_percent >= _BUSY_PERCENT:
        return StackReading("is computing", "code")
    if thread.holds_gil and inspection.state == "sleeping":
        return StackReading("is blocked in native code that holds the GIL", "code")
    return StackReading("is running" if inspection.state == "running" else "is idle", "code")
