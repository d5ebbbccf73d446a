"""Draws the views as pages. They load nothing but themselves, and the templates escape every value."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources

import jinja2

from rankwatch.present import text
from rankwatch.present.html.graph import wait_graph
from rankwatch.present.html.grid import sequence_grid
from rankwatch.present.html.overview import Overview
from rankwatch.present.html.step_plot import step_plot
from rankwatch.present.views.incident import EVERYTHING, view_incident
from rankwatch.present.views.parts import utc_time
from rankwatch.present.views.report import view_report
from rankwatch.proto.v1.query_pb2 import Incident, JobReport

_SCRIPT = (importlib.resources.files(__name__) / "templates" / "refresh.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_COMMON_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
FILE_POLICY = f"{_COMMON_POLICY}; form-action 'none'"
POLICY = f"{_COMMON_POLICY}; form-action 'self'; connect-src 'self'; script-src 'sha256-{_SCRIPT_HASH}'"
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_REFRESH_SECONDS = 3
_CLOSED_REFRESH_SECONDS = 15  # a closed incident opens again if its fault comes back


def overview_page(overview: Overview, as_of: float) -> str:
    return _render("overview.html", as_of, _REFRESH_SECONDS, view=overview)


def incident_page(incident: Incident, served: bool, as_of: float = 0.0, has_report: bool = False) -> str:
    """A page that is not `served` is a file on its own, with no script and no link to the sidecar."""
    return _render(
        "incident.html",
        as_of or incident.updated_at,
        0 if not served else _REFRESH_SECONDS if incident.open else _CLOSED_REFRESH_SECONDS,
        view=view_incident(incident, EVERYTHING, utc_time, as_of),
        grid=sequence_grid(incident),
        graph=wait_graph(incident),
        served=served,
        report=incident.run if has_report else "",
    )


def report_page(report: JobReport, served: bool) -> str:
    return _render("report.html", view=view_report(report, utc_time), plot=step_plot(report), served=served)


def not_found(reason: str, as_of: float, root: str = "../") -> str:
    """`root` leads from the page to the overview."""
    return _render("message.html", as_of, heading=reason, reason="", root=root)


def refused(reason: str) -> str:
    return _render("message.html", heading="This page is private", reason=reason, root="")


def _render(template: str, as_of: float = 0.0, refresh: int = 0, **values: object) -> str:
    values |= {"policy": POLICY if refresh else FILE_POLICY, "as_of": utc_time(as_of) if as_of else ""}
    return _TEMPLATES.get_template(template).render(values, refresh=refresh, script=_SCRIPT)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(counted=text.count, sentence=text.sentence, coordinate="{:.2%}".format)
