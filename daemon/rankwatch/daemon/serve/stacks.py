"""Answers a request for a job's stacks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from rankwatch.daemon.cluster.lead.lead import Lead
from rankwatch.daemon.incidents.stacks import ANSWER_SECONDS
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.relay.definitions import short
from rankwatch.daemon.sources.relay.runs import HostRun
from rankwatch.proto.limits import STACKS_SECONDS
from rankwatch.proto.v1.query_pb2 import GetStacksResponse, Stacks

_NAMES_LISTED = 8

Request = Callable[[object, Callable[[Stacks], None], float], None]


class NoStacks(Exception):
    """The text is one line for the user."""


async def take_stacks(sidecar: Sidecar, name: str) -> GetStacksResponse:
    name, source = _find(sidecar, name)
    if isinstance(source, Lead):
        stacks = await _ask(source.evaluator.survey.request, STACKS_SECONDS)
    else:
        member = sidecar.member_of(source)
        stacks = await _ask(member.request_stacks, STACKS_SECONDS, member.withdraw_request)
        if stacks is None:  # a lead of the first release does not answer
            stacks = await _ask(member.request_own_stacks, ANSWER_SECONDS)
    if stacks is None:
        raise NoStacks(f"{name} ended before it gave its stacks")
    return GetStacksResponse(job=name, stacks=stacks)


def _find(sidecar: Sidecar, name: str) -> tuple[str, HostRun | Lead]:
    running: dict[str, HostRun | Lead] = {
        run.name: run for run in sidecar.runs.current() if run.ended_at is None
    }
    running |= {lead.led.name: lead for lead in sidecar.leadership.running()}
    if name in running or (not name and len(running) == 1):
        name = name or next(iter(running))
        return name, running[name]
    names = ", ".join(sorted(running)[:_NAMES_LISTED])
    if not running:
        raise NoStacks("no job is running")
    raise NoStacks(
        f"{short(name)!r} is not among the running jobs: {names}"
        if name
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
