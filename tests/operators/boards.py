"""The committed dashboards, and their queries as Grafana would send them."""

import json
import re

from operators.tools import ROOT

BOARDS = {path.stem: path for path in sorted((ROOT / "dashboards" / "grafana").glob("*.json"))}


def load(name):
    return json.loads(BOARDS[name].read_text())


def panels_of(name):
    return [panel for panel in load(name)["panels"] if panel["type"] != "row"]


def filled_in(query, job, step=1):
    values = {"training_job": job, "group": ".*", "host": ".*", "__range": "10m"}
    values |= {"__interval": f"{step}s", "__interval_ms": f"{step}000", "__rate_interval": f"{4 * step}s"}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)
