"""The lead's gRPC service."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rankwatch.common.limits import MAX_MESSAGE_BYTES
from rankwatch.daemon.cluster.lead.host import Host
from rankwatch.daemon.cluster.lead.leadership import NotLedHere
from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.serve.local_services import Context, status_of
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.validation import Malformed, NotAllowed, Refusal, require
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_STREAMS = 40_000

SERVICE = peer.DESCRIPTOR.services_by_name["PeerService"].full_name
_INTRODUCTION_SECONDS = 30.0
_LAST_WRITE_SECONDS = 5.0


def make_peer_server(sidecar: Sidecar) -> grpc.aio.Server:
    server = grpc.aio.server(
        maximum_concurrent_rpcs=MAX_STREAMS,
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.server.max_pending_requests", MAX_STREAMS),
            ("grpc.server.max_pending_requests_hard_limit", MAX_STREAMS),
            # Admitting all hosts at once, as after a restart, can take longer than the default 30 s.
            ("grpc.server_max_unrequested_time_in_server", 300),
            # Two sidecars on one port would each get some of a job's hosts.
            ("grpc.so_reuseport", 0),
        ],
    )
    summarize: Any = grpc.stream_stream_rpc_method_handler(
        _Service(sidecar).summarize, response_serializer=peer.SummarizeResponse.SerializeToString
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Summarize": summarize})])
    return server


class _Service:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar

    async def summarize(self, requests: AsyncIterator[bytes], context: Context) -> None:
        try:
            led, host = self._sidecar.leadership.admit(await _introduction(requests), time.monotonic())
            async with _giving_orders(self._sidecar, led, host, context):
                async for data in requests:
                    request = _parse(data)
                    require(request.HasField("summary"), "only summaries may follow the Introduction")
                    if not host.connected:  # it has come back on another stream
                        return
                    self._sidecar.take_summary(led, host, request.summary, time.monotonic())
                    host.wake()
        except Refusal as refusal:
            if not isinstance(refusal, NotLedHere):
                self._sidecar.refused(None, refusal)
            await context.abort(status_of(refusal), str(refusal))


@contextlib.asynccontextmanager
async def _giving_orders(sidecar: Sidecar, led: LedJob, host: Host, context: Context) -> AsyncIterator[None]:
    news = asyncio.Event()
    host.wake = news.set
    news.set()
    writer = asyncio.create_task(_write_orders(sidecar, led, host, news, context))
    try:
        yield
    finally:
        host.connected = False
        news.set()
        # gRPC loses the status of a call that ends in the middle of a write, and leaves its client waiting.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(writer, _LAST_WRITE_SECONDS)


async def _write_orders(
    sidecar: Sidecar, led: LedJob, host: Host, news: asyncio.Event, context: Context
) -> None:
    while await news.wait() and host.connected:
        news.clear()
        if orders := sidecar.orders(led, host, time.monotonic()):
            try:
                await context.write(orders)
            except Exception:  # the host has gone, which the reading side sees too
                return


async def _introduction(requests: AsyncIterator[bytes]) -> peer.Introduction:
    try:
        request = _parse(await asyncio.wait_for(anext(aiter(requests), b""), _INTRODUCTION_SECONDS))
    except asyncio.TimeoutError:
        raise Malformed("no Introduction came in time") from None
    if not request.HasField("introduction"):
        raise NotAllowed("a stream must begin with an Introduction that has the job's secret")
    return request.introduction


def _parse(data: bytes) -> peer.SummarizeRequest:
    try:
        return peer.SummarizeRequest.FromString(data)
    except DecodeError:
        raise Malformed("the message is not a SummarizeRequest") from None
