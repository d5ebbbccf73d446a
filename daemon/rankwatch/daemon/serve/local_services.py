"""The gRPC services."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rankwatch.common.credentials import CONTAINER_KEY, NAMESPACE_KEY, TOKEN_KEY
from rankwatch.common.limits import MAX_MESSAGE_BYTES
from rankwatch.daemon.serve import status
from rankwatch.daemon.serve.ingest import Ingest
from rankwatch.daemon.serve.socket_proxy import SocketProxy
from rankwatch.daemon.serve.stacks import NoStacks, take_stacks
from rankwatch.daemon.serve.token import Token
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.validation import MAX_RANKS
from rankwatch.history.clock import read_clock
from rankwatch.history.job_report import no_such_job, summaries
from rankwatch.history.owners import Caller
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import query_pb2 as query
from rankwatch.proto.v1.query_pb2_grpc import add_QueryServiceServicer_to_server

MAX_CALLS = 2 * MAX_RANKS

_INGEST = ingest.DESCRIPTOR.services_by_name["IngestService"].full_name
_QUERY = query.DESCRIPTOR.services_by_name["QueryService"].full_name

Context = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
Identify = Callable[[Context], Awaitable[Caller]]


async def make_server(sidecar: Sidecar, proxy: SocketProxy, token: Token) -> grpc.aio.Server:
    identify = functools.partial(_identify, proxy, token)
    server = grpc.aio.server(
        maximum_concurrent_rpcs=MAX_CALLS,
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # With the defaults, some of many streams that open at once never do.
            ("grpc.server.max_pending_requests", MAX_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
        ],
    )
    # Requests arrive as bytes, so that one that does not parse gets an error that says so.
    report: Any = grpc.stream_stream_rpc_method_handler(
        Ingest(sidecar, identify).report,
        response_serializer=ingest.ReportResponse.SerializeToString,
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_INGEST, {"Report": report})])
    add_QueryServiceServicer_to_server(_Queries(sidecar, identify), server)  # type: ignore[arg-type]
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    for name in ("", _INGEST, _QUERY):
        await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [_INGEST, _QUERY, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    server.add_insecure_port(proxy.target)
    return server


async def _identify(proxy: SocketProxy, token: Token, context: Context) -> Caller:
    told, caller = dict(context.invocation_metadata() or ()), proxy.caller(context.peer())
    if caller is None:
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "connect through the sidecar's socket")
    assert caller is not None
    if (offered := told.get(TOKEN_KEY)) and not token.fits(offered):
        problem = f"that is not the sidecar's token: {token.whereabouts}"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)
    secret = told.get(CONTAINER_KEY, "")
    return dataclasses.replace(
        caller,
        namespace=short(told.get(NAMESPACE_KEY, "")),
        container=secret and hashlib.sha256(secret.encode()).hexdigest()[:32],
        sees_all=caller.sees_all or bool(offered),
    )


class _Queries:
    def __init__(self, sidecar: Sidecar, identify: Identify) -> None:
        self._sidecar = sidecar
        self._identify = identify

    async def _caller(self, context: Context, launch: str = "") -> Caller:
        return dataclasses.replace(await self._identify(context), launch=launch)

    async def GetSidecar(
        self, request: query.GetSidecarRequest, context: Context
    ) -> query.GetSidecarResponse:
        self._sidecar.used_at = time.monotonic()
        return status.describe_sidecar(self._sidecar, await self._caller(context))

    async def ListJobs(self, request: query.ListJobsRequest, context: Context) -> query.ListJobsResponse:
        caller = await self._caller(context, request.launch)
        return query.ListJobsResponse(
            jobs=status.describe_jobs(self._sidecar, request.launch, read_clock(), caller)
        )

    async def ListIncidents(
        self, request: query.ListIncidentsRequest, context: Context
    ) -> query.ListIncidentsResponse:
        self._sidecar.used_at = time.monotonic()
        entries = self._sidecar.registry.select(request, await self._caller(context, request.launch))
        return query.ListIncidentsResponse(incidents=[entry.incident for entry in entries])

    async def GetIncident(
        self, request: query.GetIncidentRequest, context: Context
    ) -> query.GetIncidentResponse:
        entry = self._sidecar.registry.get(request.id, await self._caller(context))
        if entry is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"there is no incident {short(request.id)!r}")
        return query.GetIncidentResponse(incident=entry.incident if entry else None)

    async def GetReport(self, request: query.GetReportRequest, context: Context) -> query.GetReportResponse:
        report = self._sidecar.report(request, await self._caller(context, request.launch))
        if report is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, no_such_job(short(request.job)))
        return query.GetReportResponse(report=report)

    async def ListReports(
        self, request: query.ListReportsRequest, context: Context
    ) -> query.ListReportsResponse:
        # A thousand of them take a while, and the checks share this thread.
        attempts = self._sidecar.registry.attempts.select(await self._caller(context))
        return query.ListReportsResponse(reports=await asyncio.to_thread(summaries, attempts, request.since))

    async def GetStacks(self, request: query.GetStacksRequest, context: Context) -> query.GetStacksResponse:
        try:
            return await take_stacks(self._sidecar, request.job, await self._caller(context))
        except NoStacks as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
            raise
