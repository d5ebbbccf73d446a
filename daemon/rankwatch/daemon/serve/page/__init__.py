"""The sidecar's pages. They load nothing but themselves, and the templates escape every value."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2

from rankwatch.daemon.serve.page.conditions import outcome_condition
from rankwatch.daemon.serve.page.graph import wait_graph
from rankwatch.daemon.serve.page.grid import sequence_grid
from rankwatch.daemon.serve.page.heat_map import SHADES, heat_map
from rankwatch.daemon.serve.page.history import MAX_SEARCH_CHARS, Selection, earlier_jobs, history
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.present import text
from rankwatch.present.names import owner_name
from rankwatch.present.wording.activity import site_of
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import Incident

if TYPE_CHECKING:  # it imports the whole sidecar, which `explain --html` does not need
    from rankwatch.daemon.serve.page.jobs import JobView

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


def overview(
    host: str,
    jobs: Sequence[JobView],
    incidents: Sequence[Incident],
    attempts: Sequence[Attempt],
    selection: Selection,
    as_of: float,
    own_jobs_only: bool = False,
) -> str:
    return _render(
        "overview.html",
        as_of,
        _REFRESH_SECONDS,
        host=host,
        jobs=jobs,
        history=history(incidents, selection),
        earlier=earlier_jobs(attempts, {view.job.run for view in jobs}, selection),
        selection=selection,
        own_jobs_only=own_jobs_only,
    )


def incident_page(incident: Incident, served: bool, as_of: float = 0.0, has_report: bool = False) -> str:
    """A page that is not `served` is a file on its own, with no script and no link to the sidecar."""
    return _render(
        "incident.html",
        as_of or incident.updated_at,
        0 if not served else _REFRESH_SECONDS if incident.open else _CLOSED_REFRESH_SECONDS,
        incident=incident,
        grid=sequence_grid(incident),
        graph=wait_graph(incident),
        served=served,
        has_report=has_report,
        kind_policy=policy_of(incident.kind),
    )


def not_found(reason: str, as_of: float, root: str = "../") -> str:
    """`root` leads from the page to the overview."""
    return _render("not_found.html", as_of, 0, reason=reason, root=root)


def refused(reason: str) -> str:
    return _render("refused.html", 0, 0, reason=reason)


def _render(template: str, as_of: float, refresh: int, **values: object) -> str:
    policy = POLICY if refresh else FILE_POLICY
    return _TEMPLATES.get_template(template).render(values, policy=policy, as_of=as_of, refresh=refresh)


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
    site=site_of,
    owner_name=owner_name,
    counted=text.count,
    duration=text.duration,
    percent="{:.0%}".format,
    name_ranks=text.name_ranks,
    ranges=text.ranges,
    step_time=text.step_time,
    thousands="{:,}".format,
    when=_when,
)
_TEMPLATES.globals.update(
    script=_SCRIPT,
    heat_map=heat_map,
    outcome_condition=outcome_condition,
    shades=SHADES,
    max_search_chars=MAX_SEARCH_CHARS,
)
