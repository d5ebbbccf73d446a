"""Answers a request for a job's stacks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable

from rankwatch.common.limits import STACKS_SECONDS
from rankwatch.daemon.cluster.lead.lead import Lead
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.diagnosis.model.suspensions import is_frozen
from rankwatch.history.incidents.stacks import ANSWER_SECONDS
from rankwatch.history.owners import Caller, is_named
from rankwatch.present.names import full_name
from rankwatch.proto.v1.query_pb2 import GetStacksResponse, Stacks

_NAMES_LISTED = 8

Request = Callable[[object, Callable[[Stacks], None], float], None]


class NoStacks(Exception):
    """The text is one line for the user."""


async def take_stacks(sidecar: Sidecar, name: str, caller: Caller) -> GetStacksResponse:
    name, source = _find(sidecar, name, caller)
    job, now = source.led.job if isinstance(source, Lead) else source.job, time.monotonic()
    if job.ranks and all(is_frozen(rank, now - job.silent_after) for rank in job.ranks.values()):
        raise NoStacks(f"{name} is suspended, along with the relays that take its stacks")
    if isinstance(source, Lead):
        stacks = await _ask(source.evaluator.survey.request, STACKS_SECONDS)
    else:
        member = sidecar.member_of(source)
        stacks = await _ask(member.request_stacks, STACKS_SECONDS, member.withdraw_request)
        if stacks is None:  # the lead has been lost meanwhile
            stacks = await _ask(member.request_own_stacks, ANSWER_SECONDS)
    if stacks is None:
        raise NoStacks(f"{name} ended before it gave its stacks")
    return GetStacksResponse(job=name, stacks=stacks)


def _find(sidecar: Sidecar, name: str, caller: Caller) -> tuple[str, HostRun | Lead]:
    sources: list[tuple[HostRun | LedJob, HostRun | Lead]] = [
        (run, run) for run in sidecar.runs.current() if run.ended_at is None
    ]
    sources += ((lead.led, lead) for lead in sidecar.leadership.running())
    running = {
        full_name(job.name, job.owner): (job, source) for job, source in sources if caller.may_read(job)
    }
    fitting = [(job.name, source) for job, source in running.values() if is_named(job.name, job.owner, name)]
    if len(fitting) == 1:
        return fitting[0]
    uses = Counter(job.name for job, _ in running.values())
    listed = sorted(job.name if uses[job.name] == 1 else full for full, (job, _) in running.items())
    names = ", ".join(listed[:_NAMES_LISTED])
    if not running:
        raise NoStacks("no job is running")
    raise NoStacks(
        f"{short(name)!r} is not among the running jobs: {names}"
        if not fitting
        else f"name one of the running jobs: {names}"
    )


async def _ask(
    request: Request, seconds: float, withdraw: Callable[[object], None] = lambda _: None
) -> Stacks | None:
    answers: asyncio.Queue[Stacks] = asyncio.Queue(1)
    request(answers, answers.put_nowait, time.monotonic())
    try:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(answers.get(), seconds)
        return None
    finally:
        withdraw(answers)
