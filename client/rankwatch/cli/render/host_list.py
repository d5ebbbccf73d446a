"""What `hosts` prints."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.cli.render.explanation import Parts
from rankwatch.cli.render.terminal import BLANK, table, text, when
from rankwatch.history.host_ranking import HostRecord
from rankwatch.present.text import count, duration

MAX_ROWS = 50


def host_list(records: Sequence[HostRecord], since: float) -> Parts:
    if not records:
        yield text(f"No host has had an incident or cost any time since {when(since)}.")
        return
    rows = (
        (
            each.host,
            f"{each.incidents:,}",
            f"{each.jobs:,}",
            f"{each.suspected:,}",
            duration(each.lost_seconds),
            f"{each.incident_ids[0]} {when(each.last_at)}" if each.incident_ids else "",
            text(each.reason, "red")
            if each.exclude
            else text(f"no: {each.doubt}" if each.doubt else "no", "dim"),
        )
        for each in records[:MAX_ROWS]
    )
    grid = table(("host", "incidents", "in jobs", "suspected", "lost", "latest incident", "exclude"), rows)
    for column in grid.columns[:-1]:
        column.no_wrap = True
    yield grid
    yield BLANK
    rest = f" {count(len(records) - MAX_ROWS, 'more host')}: see --json." if records[MAX_ROWS:] else ""
    yield text(
        f"Since {when(since)}. A host that is not to be excluded may only have run faulty code.{rest}", "dim"
    )
