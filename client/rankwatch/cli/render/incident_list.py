"""What `incidents` prints."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.cli.render.explanation import Parts, colour
from rankwatch.cli.render.terminal import table, text, when
from rankwatch.present.names import hosts_of, job_name
from rankwatch.present.text import ranges
from rankwatch.proto.v1.query_pb2 import Incident


def incident_list(found: Sequence[Incident]) -> Parts:
    if not found:
        yield text("No incidents.")
        return
    rows = (
        (
            each.id,
            when(each.opened_at),
            job_name(each.job, each.owner),
            each.kind,
            text(each.severity, colour(each)) if each.open else text("closed", "dim"),
            ranges(each.culprits, 3) or (f"({ranges(each.suspects, 3)}?)" if each.suspects else ""),
            _hosts(each),
            each.summary,
        )
        for each in found
    )
    grid = table(("id", "opened", "job", "kind", "state", "culprits", "host", "summary"), rows)
    for column in grid.columns[:-1]:
        column.no_wrap = True
    yield grid


def _hosts(incident: Incident) -> str:
    hosts = hosts_of(incident)
    named = f"{hosts[0]} +{len(hosts) - 1}" if hosts[1:] else "".join(hosts)
    return named if incident.culprits or not hosts else f"({named}?)"
