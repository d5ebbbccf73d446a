"""Keeps a host's stream to its lead going for as long as the job lives."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import random
import time
from typing import Any

import grpc

from rankwatch.common.limits import MAX_ANSWER_BYTES, MAX_RANKS_UNSCREENED
from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.sources.relay.definitions import short
from rankwatch.daemon.sources.validation import Refusal
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.peer_pb2_grpc import PeerServiceStub

Call = Any  # grpc.aio.StreamStreamCall, which is generic only in its stubs

_RETRY_SECONDS = 0.4
# A connection that is cut gives no error, so a new one is tried after this much silence beyond the usual.
_SILENCE_SECONDS = 3.0
_CONNECT_SECONDS = 2.0

log = logging.getLogger(__name__)

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_ANSWER_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


async def keep_reporting(
    reporter: Reporter, credentials: grpc.ChannelCredentials | None, certified_name: str = ""
) -> None:
    naming = [("grpc.ssl_target_name_override", certified_name)] if certified_name else []
    addresses = itertools.cycle(reporter.membership.addresses)
    address = next(addresses)
    logged: set[type] = set()
    while not reporter.is_released:
        if reporter.run.job.world_size > MAX_RANKS_UNSCREENED:  # or its hosts would all connect at once
            await asyncio.sleep(random.uniform(0, reporter.interval))
        heard_before = reporter.lead_heard_at
        # The scheme is ours, so that a job cannot name a Unix socket or another resolver.
        target = f"dns:///{address}"
        if credentials:
            channel = grpc.aio.secure_channel(target, credentials, [*_OPTIONS, *naming])
        else:
            channel = grpc.aio.insecure_channel(target, _OPTIONS)
        is_refused = False
        try:
            async with channel:
                await _report(reporter, channel)
        except grpc.aio.AioRpcError as error:
            reporter.problem = short(f"{address}: {error.details()}")
            is_refused = error.code() == grpc.StatusCode.PERMISSION_DENIED
        except (Refusal, asyncio.TimeoutError, asyncio.InvalidStateError) as error:
            reporter.problem = short(f"{address}: {str(error) or 'it does not answer'}")
        except Exception as error:
            reporter.problem = short(f"an internal error: {error!r}")
            if type(error) not in logged:
                logged.add(type(error))
                log.exception(
                    "reporting %s to its lead failed, and is tried again; please report this",
                    reporter.run.name,
                )
        reporter.is_refused = is_refused
        if reporter.lead_heard_at == heard_before:
            address = next(addresses)
        await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))


async def _report(reporter: Reporter, channel: grpc.aio.Channel) -> None:
    call: Call = PeerServiceStub(channel).Summarize()  # type: ignore[call-arg]
    await asyncio.wait_for(_introduce(call, reporter), _CONNECT_SECONDS)
    due = asyncio.Event()
    reporter.send_now = due.set
    reading = asyncio.create_task(_read_orders(call, reporter, due))
    writing = asyncio.create_task(_write_summaries(call, reporter, due))
    try:
        await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
        if writing.done():
            writing.result()
        await reading
    finally:
        reading.cancel()
        writing.cancel()
        call.cancel()


async def _read_orders(call: Call, reporter: Reporter, due: asyncio.Event) -> None:
    while not reporter.is_released:
        usual = max(reporter.run.job.stall_after / 4, reporter.interval) + reporter.interval
        orders = await asyncio.wait_for(call.read(), usual + _SILENCE_SECONDS + 2 * reporter.interval)
        if not isinstance(orders, peer.SummarizeResponse):
            return
        reporter.take_orders(orders, time.monotonic())
        if orders.urgent:
            due.set()


async def _introduce(call: Call, reporter: Reporter) -> None:
    await call.write(peer.SummarizeRequest(introduction=reporter.begin_stream(time.monotonic())))


async def _write_summaries(call: Call, reporter: Reporter, due: asyncio.Event) -> None:
    # A write fails when the stream has ended, and the reading side then learns why.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while True:
            due.clear()
            await call.write(peer.SummarizeRequest(summary=reporter.summary(time.monotonic())))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(due.wait(), reporter.interval * random.uniform(0.8, 1.0))
