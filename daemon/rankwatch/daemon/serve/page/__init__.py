"""The sidecar's pages. They hold no script and load nothing, and the templates escape every value."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

import jinja2

from rankwatch.daemon.checks.kinds import policy_of
from rankwatch.daemon.serve.page.graph import wait_graph
from rankwatch.daemon.serve.page.grid import sequence_grid
from rankwatch.proto import text
from rankwatch.proto.v1.query_pb2 import Incident, Job

MAX_INCIDENTS = 100
POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
HEADERS = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"}


def overview(host: str, jobs: Sequence[Job], incidents: Sequence[Incident], only_job: str = "") -> str:
    jobs = sorted(jobs, key=lambda job: (not job.open_incidents, job.state != "running"))
    incidents = sorted(incidents, key=lambda incident: not incident.open)[:MAX_INCIDENTS]
    return _render("overview.html", host=host, jobs=jobs, incidents=incidents, only_job=only_job)


def incident_page(incident: Incident, served: bool) -> str:
    """A page that is not `served` is a file on its own, with no link to the sidecar."""
    return _render(
        "incident.html",
        incident=incident,
        grid=sequence_grid(incident),
        graph=wait_graph(incident),
        served=served,
        kind_policy=policy_of(incident.kind),
    )


def not_found(reason: str) -> str:
    return _render("not_found.html", reason=reason)


def _render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, policy=POLICY)


def _when(wall_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(wall_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(
    basename=os.path.basename,
    counted=text.count,
    duration=text.duration,
    name_ranks=text.name_ranks,
    ranges=text.ranges,
    when=_when,
)
