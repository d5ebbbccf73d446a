"""The HTTP routes."""

from __future__ import annotations

import asyncio
import time
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Middleware
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import parse_duration, printable
from rankwatch.daemon.serve import status
from rankwatch.daemon.serve.access import LOGIN_PATH, current_caller
from rankwatch.daemon.serve.metrics.collector import SidecarCollector
from rankwatch.daemon.serve.overview import watched_jobs
from rankwatch.daemon.serve.search import Selection, choose
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.history.clock import read_clock
from rankwatch.history.documents import to_document
from rankwatch.history.job_report import no_such_job
from rankwatch.present import html
from rankwatch.present.text import sentence
from rankwatch.proto.v1.query_pb2 import GetReportRequest, JobReport, ListIncidentsRequest

_MAX_DIGITS = 9


def make_app(sidecar: Sidecar, access: Middleware) -> web.Application:
    routes, app = _Routes(sidecar), web.Application(middlewares=[access])
    app.router.add_get(LOGIN_PATH, routes.logged_in)
    app.router.add_get("/-/healthy", routes.healthy)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/api/v1/jobs", routes.jobs)
    app.router.add_get("/api/v1/incidents", routes.incidents)
    app.router.add_get("/api/v1/incidents/{id}", routes.incident)
    app.router.add_get("/api/v1/report", routes.report)
    app.router.add_get("/", routes.overview)
    app.router.add_get("/report", routes.report_page)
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

    async def logged_in(self, request: web.Request) -> web.Response:
        raise web.HTTPFound("./")

    async def metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics), headers={"Content-Type": content_type})

    async def jobs(self, request: web.Request) -> web.Response:
        jobs = status.describe_jobs(self._sidecar, "", read_clock(), current_caller())
        return web.json_response({"jobs": list(map(to_document, jobs))})

    async def incidents(self, request: web.Request) -> web.Response:
        try:
            entries = self._sidecar.registry.select(_selection(request), current_caller())
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response(text=f'{{"incidents":[{",".join(entry.document for entry in entries)}]}}')

    async def incident(self, request: web.Request) -> web.Response:
        if entry := self._sidecar.registry.get(request.match_info["id"], current_caller()):
            return web.json_response(text=entry.document)
        return web.json_response({"error": "there is no such incident"}, status=404)

    async def report(self, request: web.Request) -> web.Response:
        if (report := self._report(request)) is None:
            return web.json_response({"error": _no_report(request)}, status=404)
        return web.json_response(await asyncio.to_thread(to_document, report))

    async def overview(self, request: web.Request) -> web.Response:
        sidecar, now, query, caller = self._sidecar, read_clock(), request.query, current_caller()
        try:
            pages = _whole_number(request, "page"), _whole_number(request, "jobs_page")
            selection = Selection(query.get("job", ""), query.get("q", ""), *pages)
        except ValueError as error:
            return _html(html.not_found(sentence(str(error)), now.wall, root="./"), 400)
        records = [*watched_jobs(sidecar, now, caller)], sidecar.registry.incidents(caller)
        attempts, host = sidecar.registry.attempts.select(caller), sidecar.runs.host
        chosen = await asyncio.to_thread(
            choose, selection, host, not caller.sees_all, *records, attempts, now.wall
        )
        return _html(await asyncio.to_thread(html.overview_page, chosen, now.wall))

    async def latest(self, request: web.Request) -> web.Response:
        """For alerts and dashboards, which know the job and not the incident."""
        wanted = ListIncidentsRequest(job=request.query.get("job", ""))
        entries = self._sidecar.registry.select(wanted, current_caller())
        if not entries:
            return _html(html.not_found("This sidecar has no incident of that job.", read_clock().wall), 404)
        # A straggler that is open on some other job is not what a link without a job means.
        open_ones = [entry.incident for entry in entries if entry.incident.open and "job" in request.query]
        worst = min(open_ones, key=lambda each: each.severity != "critical", default=entries[0].incident)
        raise web.HTTPFound(quote(worst.id, safe=""))

    async def incident_page(self, request: web.Request) -> web.Response:
        registry, now = self._sidecar.registry, read_clock().wall
        if not (entry := registry.get(request.match_info["id"], current_caller())):
            return _html(html.not_found("This sidecar has no such incident.", now), 404)
        incident, served = entry.incident, request.query.get("save") != "true"
        has_report = registry.attempts.get(incident.run) is not None
        # A page with many stacks takes a while, and the checks share this thread.
        response = _html(await asyncio.to_thread(html.incident_page, incident, served, now, has_report))
        if not served:
            name = f"incident-{quote(incident.id, safe='')}.html"
            response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
        return response

    async def report_page(self, request: web.Request) -> web.Response:
        if (report := self._report(request)) is None:
            return _html(html.not_found(sentence(_no_report(request)), read_clock().wall, root="./"), 404)
        return _html(await asyncio.to_thread(html.report_page, report, served=True))

    def _report(self, request: web.Request) -> JobReport | None:
        return self._sidecar.report(GetReportRequest(job=request.query.get("job", "")), current_caller())


def _html(text: str, status_code: int = 200) -> web.Response:
    return web.Response(text=text, status=status_code, content_type="text/html", headers=html.HEADERS)


def _no_report(request: web.Request) -> str:
    return no_such_job(printable(request.query.get("job", ""), MAX_NAME_CHARS))


def _selection(request: web.Request) -> ListIncidentsRequest:
    open_only = request.query.get("open", "false")
    if open_only not in ("true", "false"):
        raise ValueError("open must be true or false")
    return ListIncidentsRequest(
        job=request.query.get("job", ""),
        host=request.query.get("host", ""),
        since=_since(request.query.get("since", "0")),
        open_only=open_only == "true",
        limit=_whole_number(request, "limit"),
    )


def _whole_number(request: web.Request, name: str) -> int:
    text = request.query.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
        raise ValueError(f"{name} must be a whole number")
    return int(text)


def _since(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError:
        raise ValueError("since must be seconds since 1970, or an age such as 90m or 7d") from None
    return max(read_clock().wall - seconds, 0) if text.rstrip()[-1].isalpha() else seconds
