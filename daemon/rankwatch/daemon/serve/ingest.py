"""The service that takes relays' streams."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.relay.stream import RelayStream
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.daemon.sources.validation import Malformed, OtherRelease, Refusal, require
from rankwatch.history.owners import Caller
from rankwatch.proto.release import RELEASE, RELEASE_KEY, mismatch
from rankwatch.proto.v1 import ingest_pb2 as ingest

_HELLO_SECONDS = 30.0


class Ingest:
    def __init__(self, sidecar: Sidecar, identify: Callable[[Any], Awaitable[Caller]]) -> None:
        self._sidecar = sidecar
        self._identify = identify

    async def report(self, requests: AsyncIterator[bytes], context: Any) -> None:
        feed, caller = None, await self._identify(context)
        try:
            hello = await _hello(requests)
            run, feed = self._sidecar.join(hello, caller, time.monotonic())
            self._sidecar.sources.append(stream := RelayStream(run, feed, hello))
            await context.write(ingest.ReportResponse(welcome=ingest.Welcome(run=run.id)))
            async for data in requests:
                if feed.closed_at is not None:  # the rank has reconnected on another stream
                    return
                await self._take(run, stream, _parse(data), context)
        except Refusal as refusal:
            self._sidecar.refused(feed, refusal)
            await context.abort(grpc.StatusCode[refusal.STATUS], str(refusal), ((RELEASE_KEY, RELEASE),))
        finally:
            if feed:
                feed.close(time.monotonic())

    async def _take(
        self, run: HostRun, stream: RelayStream, request: ingest.ReportRequest, context: Any
    ) -> None:
        if request.HasField("inspection"):
            self._sidecar.take_inspection(run, request.inspection)
            return
        require(request.HasField("batch"), "only batches and inspections may follow the Hello")
        feed, now = stream.feed, time.monotonic()
        stream.take(request.batch, now)
        self._sidecar.note_events(len(request.batch.events.kinds), now)
        while feed.wanted_inspections:
            await context.write(
                ingest.ReportResponse(inspect=ingest.Inspect(rank=feed.wanted_inspections.pop(0)))
            )
        await context.write(ingest.ReportResponse(acknowledgement={"batch": request.batch.number}))  # type: ignore[arg-type]


async def _hello(requests: AsyncIterator[bytes]) -> ingest.Hello:
    try:
        request = _parse(await asyncio.wait_for(anext(aiter(requests), b""), _HELLO_SECONDS))
    except asyncio.TimeoutError:
        raise Malformed(f"no Hello came within {_HELLO_SECONDS:.0f} s") from None
    require(
        request.ByteSize() and request.WhichOneof("body") in ("hello", None),
        "a stream must begin with a Hello",
    )
    if request.hello.release != RELEASE:
        raise OtherRelease(mismatch(trainer=short(request.hello.release), sidecar=RELEASE))
    return request.hello


def _parse(data: bytes) -> ingest.ReportRequest:
    try:
        return ingest.ReportRequest.FromString(data)
    except DecodeError:
        raise Malformed("the message is not a ReportRequest") from None
