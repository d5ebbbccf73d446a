"""A job's report as one page. It holds no script and loads nothing, and the template escapes every value."""

from __future__ import annotations

import time

import jinja2

from rankwatch.daemon.serve.report_page.step_plot import step_plot
from rankwatch.present import text
from rankwatch.present.wording import report as report_words
from rankwatch.proto.v1.query_pb2 import JobReport

# Of each list. Further rows are folded away.
MAX_OPEN_ROWS = 5
POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
HEADERS = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"}


def report_page(report: JobReport, served: bool) -> str:
    """A page that is not `served` is a file on its own, with no link to the sidecar."""
    return _TEMPLATES.get_template("report.html").render(
        report=report,
        served=served,
        plot=step_plot(report),
        words=report_words,
        colours={name: field for field, name in report_words.PART_NAMES.items()},
        open_rows=MAX_OPEN_ROWS,
        policy=POLICY,
    )


def _when(wall_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(wall_time))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters.update(
    counted=text.count,
    duration=text.duration,
    sentence=text.sentence,
    step_time=text.step_time,
    percent=report_words.percent,
    coordinate="{:.2%}".format,
    when=_when,
)
