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
    routes, app = _Routes(sidecar), web.Application()
    app.router.add_get("/-/healthy", routes.healthy)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/api/v1/jobs", routes.jobs)
    app.router.add_get("/api/v1/incidents", routes.incidents)
    app.router.add_get("/api/v1/incidents/{id}", routes.incident)
    app.router.add_get("/", routes.overview)
    app.router.add_get("/incidents/latest", routes.latest)
    app.router.add_get("/incidents/{id}", routes.incident_page)
    return app


class _Routes:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._metrics = CollectorRegistry()
        self._metrics.register(SidecarCollector(sidecar, time.monotonic))

    async def healthy(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics), headers={"Content-Type": content_type})

    async def jobs(self, request: web.Request) -> web.Response:
        return web.json_response(
            {"jobs": list(map(to_document, status.describe_jobs(self._sidecar, "", read_clock())))}
        )

    async def incidents(self, request: web.Request) -> web.Response:
        try:
            entries = self._sidecar.registry.select(_selection(request))
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response(text=f'{{"incidents":[{",".join(entry.document for entry in entries)}]}}')

    async def incident(self, request: web.Request) -> web.Response:
        if entry := self._sidecar.registry.get(request.match_info["id"]):
            return web.json_response(text=entry.document)
        return web.json_response({"error": "there is no such incident"}, status=404)

    async def overview(self, request: web.Request) -> web.Response:
        job = request.query.get("job", "")
        found = [entry.incident for entry in self._sidecar.registry.select(ListIncidentsRequest(job=job))]
        shown = [
            each for each in status.describe_jobs(self._sidecar, "", read_clock()) if job in ("", each.name)
        ]
        return _html(page.overview(self._sidecar.settings.host, shown, found, job))

    async def latest(self, request: web.Request) -> web.Response:
        """For alerts and dashboards, which know the job and not the incident."""
        entries = self._sidecar.registry.select(ListIncidentsRequest(job=request.query.get("job", "")))
        if not entries:
            return _html(page.not_found("This sidecar has no incident of that job."), 404)
        # A straggler that is open on some other job is not what a link without a job means.
        open_ones = [entry.incident for entry in entries if entry.incident.open and "job" in request.query]
        worst = min(open_ones, key=lambda each: each.severity != "critical", default=entries[0].incident)
        raise web.HTTPFound(quote(worst.id, safe=""))

    async def incident_page(self, request: web.Request) -> web.Response:
        if entry := self._sidecar.registry.get(request.match_info["id"]):
            # A page with many stacks takes a while, and the checks share this thread.
            return _html(await asyncio.to_thread(page.incident_page, entry.incident, served=True))
        return _html(page.not_found("This sidecar has no such incident."), 404)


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
