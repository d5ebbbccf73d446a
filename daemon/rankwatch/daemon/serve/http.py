"""The HTTP routes."""

from __future__ import annotations

import asyncio
import time
from urllib.parse import quote

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from rankwatch.daemon.clock import read_clock
from rankwatch.daemon.serve import page, status
from rankwatch.daemon.serve.metrics import SidecarCollector
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.proto.documents import to_document
from rankwatch.proto.v1.query_pb2 import ListIncidentsRequest

_MAX_LIMIT_DIGITS = 9


def make_app(sidecar: Sidecar) -> web.Application:
    routes = web.RouteTableDef()
    registry = CollectorRegistry()
    registry.register(SidecarCollector(sidecar, time.monotonic))

    @routes.get("/-/healthy")
    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @routes.get("/metrics")
    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    @routes.get("/api/v1/jobs")
    async def jobs(request: web.Request) -> web.Response:
        return web.json_response(
            {"jobs": list(map(to_document, status.describe_jobs(sidecar, "", read_clock())))}
        )

    @routes.get("/api/v1/incidents")
    async def incidents(request: web.Request) -> web.Response:
        try:
            entries = sidecar.registry.select(_selection(request))
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response(text=f'{{"incidents":[{",".join(entry.document for entry in entries)}]}}')

    @routes.get("/api/v1/incidents/{id}")
    async def incident(request: web.Request) -> web.Response:
        if entry := sidecar.registry.get(request.match_info["id"]):
            return web.json_response(text=entry.document)
        return web.json_response({"error": "there is no such incident"}, status=404)

    @routes.get("/")
    async def overview(request: web.Request) -> web.Response:
        job = request.query.get("job", "")
        found = [entry.incident for entry in sidecar.registry.select(ListIncidentsRequest(job=job))]
        shown = [each for each in status.describe_jobs(sidecar, "", read_clock()) if job in ("", each.name)]
        return _html(page.overview(sidecar.settings.host, shown, found, job))

    @routes.get("/incidents/latest")
    async def latest(request: web.Request) -> web.Response:
        """For alerts and dashboards, which know the job and not the incident."""
        entries = sidecar.registry.select(ListIncidentsRequest(job=request.query.get("job", "")))
        if not entries:
            return _html(page.not_found("This sidecar has no incident of that job."), 404)
        # A straggler that is open on some other job is not what a link without a job means.
        open_ones = [entry.incident for entry in entries if entry.incident.open and "job" in request.query]
        worst = min(open_ones, key=lambda each: each.severity != "critical", default=entries[0].incident)
        raise web.HTTPFound(quote(worst.id, safe=""))

    @routes.get("/incidents/{id}")
    async def incident_page(request: web.Request) -> web.Response:
        if entry := sidecar.registry.get(request.match_info["id"]):
            # A page with many stacks takes a while, and the checks share this thread.
            return _html(await asyncio.to_thread(page.incident_page, entry.incident, served=True))
        return _html(page.not_found("This sidecar has no such incident."), 404)

    app = web.Application()
    app.add_routes(routes)
    return app


def _html(text: str, status_code: int = 200) -> web.Response:
    return web.Response(text=text, status=status_code, content_type="text/html", headers=page.HEADERS)


def _selection(request: web.Request) -> ListIncidentsRequest:
    limit, open_only = request.query.get("limit", "0"), request.query.get("open", "false")
    if not (limit.isascii() and limit.isdigit() and len(limit) <= _MAX_LIMIT_DIGITS):
        raise ValueError("limit must be a whole number")
    if open_only not in ("true", "false"):
        raise ValueError("open must be true or false")
    return ListIncidentsRequest(
        job=request.query.get("job", ""), open_only=open_only == "true", limit=int(limit)
    )
