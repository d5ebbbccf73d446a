"""The flags of `rankwatch report`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rankwatch.cli.commands import options
from rankwatch.cli.commands.output import Problem, answer, check_html_name, explained, write_file
from rankwatch.cli.log import say

if TYPE_CHECKING:
    from rankwatch.proto.v1.query_pb2 import JobReport

_FILE = click.Path(dir_okay=False, readable=False, allow_dash=True)


@click.command()
@click.argument("job", metavar="[JOB|FILE]", default="")
@options.socket
@options.state_dir
@options.as_json
@click.option("--html", type=_FILE, help="Write it as one web page with plots. - is standard output.")
@click.option("--trace", type=_FILE, help="Write the ranks' latest operations as a timeline for Perfetto.")
def report(
    job: str, socket: Path, state_dir: Path, as_json: bool, html: str | None, trace: str | None
) -> None:
    """Say where a job's time went, while it runs or afterwards. By default the newest job's."""
    from rankwatch.cli.commands.lookup import find_report
    from rankwatch.present.terminal.report import job_report

    _check_outputs(as_json, html, trace)
    with explained():
        found = find_report(job, socket, state_dir, with_operations=trace is not None)
    if html is not None:
        from rankwatch.present.html import report_page

        write_file(html, report_page(found, served=False))
    if trace is not None:
        _write_trace(trace, found)
    if as_json or (html is None and trace is None):
        answer(as_json, found, job_report(found))


def _check_outputs(as_json: bool, html: str | None, trace: str | None) -> None:
    """`report --trace FILE` must not write over what was meant to be read."""
    from rankwatch.history.report_format import ReportError, read_job_report, read_report

    if [as_json, html == "-", trace == "-"].count(True) > 1:
        raise click.UsageError("only one of --json, --html and --trace can write to standard output")
    check_html_name(html, "job")
    if trace not in (None, "-") and not Path(str(trace)).suffix:
        raise click.UsageError(
            "the file after --trace needs a suffix such as .json; put the job before --trace"
        )
    if trace and os.path.isfile(trace):
        for read in (read_job_report, read_report):
            with contextlib.suppress(ReportError):
                read(Path(trace))
                raise click.UsageError(f"--trace would overwrite the report in {trace}; name another file")


def _write_trace(path: str, found: JobReport) -> None:
    from rankwatch.present.trace import missing_ranks, trace

    if not any(host.ranks for host in found.operations):
        raise Problem(
            f"there are no operations of {found.job} for a trace. They are kept for the latest attempts only,"
            " and in a --report-dir, but not in what --json prints"
        )
    write_file(path, trace(found))
    if missing := missing_ranks(found):
        is_copy = found.attempts[-1].mirrored
        say(
            f"{missing}; "
            + ("ask the job's lead for the others" if is_copy else "no operation of the others was seen")
        )
