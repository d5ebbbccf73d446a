"""Words for pauses: the one under way, and those that a report adds up."""

from __future__ import annotations

from rankwatch.diagnosis.model.errands import AWAITING_REQUESTS
from rankwatch.present.text import count, duration, name_ranks
from rankwatch.present.views.parts import given
from rankwatch.present.wording.phrases import subject
from rankwatch.proto.v1.attempt_pb2 import Errand, PauseTotal
from rankwatch.proto.v1.query_pb2 import Job, JobReport

WAITING_FOR_REQUESTS = AWAITING_REQUESTS.name

# By CurrentPause.work. These follow "has".
_WORK = {
    "computing": "computed",
    "compiling": "been compiling",
    "moving_data": "been reading or writing",
    "checkpoint": "been in a checkpoint",
}


def current_pause(job: Job) -> str:
    """Such as `ranks 1-2 wait for evaluate (train.py:88) on rank 0, which has computed for 12 s`."""
    errand, work, so_far = job.pause.errand, job.pause.work, duration(job.pause.seconds)
    if work == "requests":
        return f"it waits for requests ({so_far} so far)"
    if not (errand.name or errand.line or errand.ranks):
        return (
            f"it has {_WORK[work]} for {so_far}" if work in _WORK else f"no work has been seen for {so_far}"
        )
    waiting = f"{_waiters(job)} for {errand_name(errand, job.world_size)}"
    if work not in _WORK:
        return f"{waiting}, where no work is seen ({so_far} so far)"
    return f"{waiting}, which {'have' if _size(errand) > 1 else 'has'} {_WORK[work]} for {so_far}"


def is_awaited(job: Job) -> bool:
    """Its pause is the doing of only some of its ranks."""
    return 0 < _size(job.pause.errand) < job.world_size


def errand_name(errand: Errand, world_size: int) -> str:
    """Such as `evaluate (train.py:88) on rank 0`."""
    what = f"{errand.name} ({errand.line})" if errand.name and errand.line else errand.name or errand.line
    size = _size(errand)
    if size > 1 and size == world_size:
        who = "all ranks"
    elif size > len(errand.ranks):
        who = count(size, "rank")
    else:
        who = name_ranks(errand.ranks) if size else ""
    return " on ".join(given(what or "something unknown", who))


def pause_name(pause: PauseTotal, world_size: int) -> str:
    """Such as `evaluate (train.py:88) on rank 0, 3 times`."""
    times = "once" if pause.times == 1 else count(pause.times, "time") if pause.times else ""
    return ", ".join(given(errand_name(pause.errand, world_size), times))


def named_pauses(report: JobReport) -> list[PauseTotal]:
    """The longest first. A server's idle time is not among them."""
    pauses = (each for each in report.pauses if not _is_idling(report, each))
    return sorted(pauses, key=lambda each: -each.seconds)


def idle_seconds(report: JobReport) -> float:
    """The part of its pauses in which a server waited for requests."""
    return min(sum(each.seconds for each in report.pauses if _is_idling(report, each)), report.split.pauses)


def _is_idling(report: JobReport, pause: PauseTotal) -> bool:
    return report.serving and pause.errand.name == WAITING_FOR_REQUESTS


def _size(errand: Errand) -> int:
    return max(errand.rank_count, len(errand.ranks))


def _waiters(job: Job) -> str:
    """Of ranks on other hosts, it is only known that they cannot go on."""
    errand = job.pause.errand
    if not is_awaited(job):
        return "the job waits"
    if _size(errand) > len(errand.ranks):
        return "the other ranks wait"
    gone = {rank.placement.rank for rank in job.ranks if rank.state == "left"}
    others = set(range(job.world_size)).difference(errand.ranks, gone)
    return subject(others, "waits", "wait") if others else "the job waits"
