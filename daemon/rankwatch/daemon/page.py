"""The sidecar's page. Text from jobs reaches it only through `escape`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from urllib.parse import quote

from rankwatch.proto.text import ranges
from rankwatch.proto.v1.query_pb2 import Incident, Job

MAX_INCIDENTS = 100
HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}

_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color-scheme: light dark }
table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #8884 }
"""


def overview(host: str, jobs: Sequence[Job], incidents: Sequence[Incident]) -> str:
    job_rows = (
        map(
            escape, (job.name, job.state, f"{len(job.ranks)} of {job.world_size}", "; ".join(job.blind_spots))
        )
        for job in jobs
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5">
<title>rankwatch on {escape(host)}</title><style>{_STYLE}</style>
<h1>rankwatch on {escape(host)}</h1>
<h2>Incidents</h2>
{_table(("id", "job", "kind", "state", "culprits", "summary"), map(_incident_row, incidents))}
<h2>Jobs</h2>{_table(("job", "state", "ranks reporting", "cannot be seen"), job_rows)}
<p><a href="metrics">metrics</a> · <a href="api/v1/jobs">jobs</a> · <a href="api/v1/incidents">incidents</a>
"""


def _incident_row(incident: Incident) -> list[str]:
    link = f'<a href="api/v1/incidents/{quote(incident.id, safe="")}">{escape(incident.id)}</a>'
    state = incident.severity if incident.open else "closed"
    return [
        link,
        *map(escape, (incident.job, incident.kind, state, ranges(incident.culprits), incident.summary)),
    ]


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr><td>{'<td>'.join(row)}\n" for row in rows)
    return f"<table><tr><th>{'<th>'.join(headings)}\n{body}</table>" if body else "<p>None."
