"""Keeps a host's stream to its lead going for as long as the job lives."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import random
import ssl
import time

from rankwatch.common.limits import MAX_ANSWER_BYTES
from rankwatch.daemon.cluster import wire
from rankwatch.daemon.cluster.member.reporter import Reporter, connecting_seconds
from rankwatch.daemon.settings import split_address
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.validation import Malformed, NotAllowed, OtherRelease, Refusal, within
from rankwatch.proto.release import RELEASE, mismatch
from rankwatch.proto.v1.peer_pb2 import SummarizeResponse

_RETRY_SECONDS = 0.4
_OTHER_RELEASE_RETRY_SECONDS = 5.0
# A connection that is cut gives no error, so a new one is tried after this much silence beyond the usual.
_SILENCE_SECONDS = 3.0
_CONNECT_SECONDS = 2.0

log = logging.getLogger(__name__)


async def keep_reporting(reporter: Reporter, tls: ssl.SSLContext | None, certified_name: str = "") -> None:
    addresses = itertools.cycle(reporter.membership.addresses)
    address, spread = next(addresses), connecting_seconds(reporter.run.job.world_size)
    logged: set[type] = set()
    while not reporter.is_released:
        await asyncio.sleep(random.uniform(0, spread))
        heard_before = reporter.lead_heard_at
        try:
            await _report(reporter, address, tls, certified_name, _CONNECT_SECONDS + spread)
        except OtherRelease as refusal:
            if not reporter.has_other_release:
                log.warning("only this host's ranks of %s are checked, as %s", reporter.run.name, refusal)
            reporter.problem, reporter.has_other_release = short(str(refusal)), True
            await asyncio.sleep(_OTHER_RELEASE_RETRY_SECONDS)
        except (Refusal, OSError, EOFError, asyncio.TimeoutError) as error:
            why = "it closed the connection" if isinstance(error, EOFError) else str(error)
            if not reporter.has_other_release:  # which another of its addresses has shown
                reporter.problem = short(f"{address}: {why or 'it does not answer'}")
            reporter.is_refused = isinstance(error, NotAllowed)
        except Exception as error:
            reporter.problem = short(f"an internal error: {error!r}")
            if type(error) not in logged:
                logged.add(type(error))
                log.exception(
                    "reporting %s to its lead failed, and is tried again; please report this",
                    reporter.run.name,
                )
        if reporter.lead_heard_at == heard_before:
            address = next(addresses)
        await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))


async def _report(
    reporter: Reporter, address: str, tls: ssl.SSLContext | None, certified_name: str, patience: float
) -> None:
    host, port = split_address(address)
    name = (certified_name or host) if tls else None
    connecting = asyncio.open_connection(host, port, ssl=tls, server_hostname=name, happy_eyeballs_delay=0.25)
    reader, writer = await asyncio.wait_for(connecting, patience)
    tasks: list[asyncio.Task[None]] = []
    try:
        writer.write(wire.GREETING)
        await asyncio.wait_for(_read_greeting(reader), patience)
        reporter.has_other_release, due = False, asyncio.Event()
        reporter.send_now = due.set
        writer.write(wire.framed(reporter.begin_stream(time.monotonic())))
        tasks.append(asyncio.create_task(_read_orders(reader, reporter, due)))
        tasks.append(asyncio.create_task(_write_summaries(writer, reporter, due)))
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        writer.transport.abort()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _read_greeting(reader: asyncio.StreamReader) -> None:
    begun, release = await reader.readexactly(4), ""
    if begun[::3] != b"\x00\x04":  # gRPC's first frame, which is short and of this type
        release = wire.release_in(begun + await reader.readexactly(len(wire.GREETING) - len(begun)))
    if release != RELEASE:
        raise OtherRelease(mismatch(lead=release, host=RELEASE))


async def _read_orders(reader: asyncio.StreamReader, reporter: Reporter, due: asyncio.Event) -> None:
    while not reporter.is_released:
        usual = max(reporter.run.job.stall_after / 4, reporter.interval) + reporter.interval
        orders = await asyncio.wait_for(
            _next_orders(reader), usual + _SILENCE_SECONDS + 2 * reporter.interval
        )
        if orders.refusal:
            raise (NotAllowed if orders.refusal_reason == NotAllowed.REASON else Malformed)(orders.refusal)
        before = reporter.interval
        reporter.take_orders(orders, time.monotonic())
        if orders.urgent or reporter.interval < before / 2:
            due.set()


async def _next_orders(reader: asyncio.StreamReader) -> SummarizeResponse:
    length = int.from_bytes(await reader.readexactly(wire.LENGTH_BYTES), "big")
    within(length, MAX_ANSWER_BYTES, "bytes in a message")
    return wire.parsed(SummarizeResponse, await reader.readexactly(length))


async def _write_summaries(writer: asyncio.StreamWriter, reporter: Reporter, due: asyncio.Event) -> None:
    # Before Python 3.12, wait_for can swallow a cancellation, and summaries would go to a closed stream.
    while not writer.is_closing():
        due.clear()
        writer.write(wire.framed(reporter.summary(time.monotonic())))
        with contextlib.suppress(OSError):  # the reading side learns why
            await writer.drain()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(due.wait(), reporter.interval * random.uniform(0.8, 1.0))
