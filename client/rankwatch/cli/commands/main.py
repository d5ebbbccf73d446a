"""The commands and their flags. Each imports what it needs when it runs, so that all start quickly."""

from __future__ import annotations

import logging
import sys
import time
from pathlib import Path
from typing import Any

import click

from rankwatch.cli.commands import options
from rankwatch.cli.commands.hosts_command import hosts
from rankwatch.cli.commands.options import DURATION, option
from rankwatch.cli.commands.output import Problem, answer, check_html_name, explained, write_file
from rankwatch.cli.commands.report_command import report
from rankwatch.common.addresses import DEFAULT_HTTP
from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.daemon.settings import AUTO, DEFAULT_STALL_AFTER, Settings, SocketTaken, StartupError

DEMO_CASES = ("mismatch", "absent", "exited", "deadlock", "healthy")


class _Commands(click.Group):
    """Says what is wrong with a command line in one line, without the usage text."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise Problem(error.format_message(), error.exit_code) from None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="rankwatch")
def rankwatch() -> None:
    """Names the rank, the cause and the line of code when a PyTorch training job goes wrong."""


rankwatch.add_command(hosts)
rankwatch.add_command(report)


@rankwatch.command()
@options.socket
@option(
    "--http",
    type=options.ADDRESS,
    default=DEFAULT_HTTP,
    show_default=True,
    help=f"Where to serve metrics, the API and the page. `{AUTO}` falls back to any free port.",
)
@options.state_dir
@option(
    "--stall-after",
    type=DURATION,
    default=f"{DEFAULT_STALL_AFTER:g}s",
    show_default=True,
    help="How long ranks may wait before it is an incident. A job can set its own.",
)
@options.idle_after
@option(
    "--host-name", default="", help="The host's name in incidents and metrics. By default each rank's own."
)
@options.report_dir
@option("--exit-when-idle", type=DURATION, help="Exit once there has been no job for this long.")
@options.notify
@options.peers_and_security
def daemon(**settings: Any) -> None:
    """Run the sidecar for this host."""
    from rankwatch.daemon.serve.server import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        serve(Settings(**settings))
    except StartupError as error:
        raise Problem(error, SocketTaken.EXIT_CODE if isinstance(error, SocketTaken) else 1) from None


@rankwatch.command(context_settings={"allow_interspersed_args": False})
@options.socket
@options.state_dir
@option("--http", type=options.ADDRESS, default=AUTO, help="The address of a sidecar that this starts.")
@option("--job", default="", help="The job's name. By default the scheduler's, or the script's.")
@option("--stall-after", type=DURATION, help="How long ranks may wait before it is an incident.")
@options.idle_after
@options.report_dir
@option(
    "--abort-on",
    type=options.KIND_LIST,
    help="End the job, with exit code 86, on an incident of these kinds: a list with commas, or `any`"
    " for all but slowdown.",
)
@option(
    "--abort-after",
    type=options.DURATION_OR_0,
    help="How long such an incident must stay open. By default 0 for a critical one and 5m for a warning.",
)
@options.notify
@options.peers_of_run
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **settings: Any) -> None:
    """Watch a command: rankwatch run -- torchrun --nproc-per-node 4 train.py

    Starts a sidecar if none is listening. Signals, output and the exit code pass through.
    """
    from rankwatch.cli.commands.build_tap import build_on_first_use
    from rankwatch.cli.run.job_notifier import hide_notify_variables
    from rankwatch.cli.run.launch import CannotStart, Launch, launch

    if settings["abort_after"] is not None and not settings["abort_on"]:
        raise click.UsageError("--abort-after needs --abort-on")
    hide_notify_variables()
    build_on_first_use()
    try:
        sys.exit(launch(Launch(command=command, **settings)).exit_code)
    except CannotStart as error:
        raise Problem(error, error.exit_code) from None


@rankwatch.command("build-tap")
def build_tap() -> None:
    """Compile the native tap for this torch and Python, which makes watching far cheaper."""
    from rankwatch.cli.commands.build_tap import NotBuilt, build_now

    try:
        click.echo(f"The native tap is ready: {printable(str(build_now()), MAX_TEXT_CHARS)}")
    except NotBuilt as error:
        raise Problem(f"the Python tap serves, as the native one cannot be built: {error}") from None


@rankwatch.command()
@click.argument("case", type=click.Choice(DEMO_CASES), default=DEMO_CASES[0])
@options.socket
@options.state_dir
def demo(case: str, socket: Path, state_dir: Path) -> None:
    """Train a small model on four CPU ranks, with a fault, and diagnose it live."""
    from rankwatch.cli.commands.demo import run_demo

    if problem := run_demo(case, socket, state_dir):
        raise Problem(problem)


@rankwatch.command()
@options.socket
@options.as_json
def status(socket: Path, as_json: bool) -> None:
    """Show the jobs that the sidecar watches, and what it cannot see."""
    from rankwatch.cli.connection import connect
    from rankwatch.present.terminal import listings

    with explained(), connect(socket) as client:
        sidecar, jobs, found = client.sidecar(), client.jobs(), client.incidents(open_only=True)
    answer(as_json, {"sidecar": sidecar, "jobs": jobs}, listings.status(sidecar, jobs, found, time.time()))


@rankwatch.command()
@options.socket
@click.option("--job", default="", help="Only this job.")
@click.option("--interval", type=DURATION, default="1s", show_default=True, help="Time between updates.")
@click.option("--once", is_flag=True, help="Print every row once and exit, as it does outside a terminal.")
def top(socket: Path, job: str, interval: float, once: bool) -> None:
    """Show jobs, groups and ranks live, worst first."""
    from rankwatch.cli.commands.top import MAX_INTERVAL_SECONDS, show_top

    if interval > MAX_INTERVAL_SECONDS:
        raise click.UsageError(f"--interval must be at most {MAX_INTERVAL_SECONDS}s")
    with explained():
        show_top(socket, printable(job, MAX_TEXT_CHARS), interval, once)


@rankwatch.command()
@click.argument("job", default="")
@options.socket
@click.option("--all", "everything", is_flag=True, help="Show every place, thread and frame.")
@options.as_json
def stacks(job: str, socket: Path, everything: bool, as_json: bool) -> None:
    """Show where every rank of a job is now, on all its hosts, with equal stacks merged."""
    from rankwatch.cli.connection import connect
    from rankwatch.present.terminal.incident import job_stacks

    with explained(), connect(socket) as client:
        found = client.stacks(printable(job, MAX_TEXT_CHARS))
    answer(as_json, found, job_stacks(found.job, found.stacks, everything))


@rankwatch.command()
@options.socket
@options.state_dir
@click.option("--job", default="", help="Only this job's.")
@click.option("--host", default="", help="Only those whose culprits, or else suspects, are on this host.")
@click.option("--since", type=DURATION, help="Only those that were open within this time, such as 12h or 7d.")
@click.option("--open", "open_only", is_flag=True, help="Only open ones.")
@click.option("--limit", type=click.IntRange(0, 2**31), default=0, help="At most this many.")
@options.as_json
def incidents(
    socket: Path,
    state_dir: Path,
    job: str,
    host: str,
    since: float | None,
    open_only: bool,
    limit: int,
    as_json: bool,
) -> None:
    """List incidents, newest first. Reads the state folder if no sidecar is running."""
    from rankwatch.cli.commands import lookup
    from rankwatch.present.terminal.listings import incident_list

    job, host = printable(job, MAX_TEXT_CHARS), printable(host, MAX_TEXT_CHARS)
    start = time.time() - since if since else 0.0
    with explained():
        found = lookup.list_incidents(socket, state_dir, limit, job, open_only, host, start)
    answer(as_json, {"incidents": found}, incident_list(found))


@rankwatch.command()
@click.argument("incident", metavar="[ID|FILE]", default="")
@options.socket
@options.state_dir
@click.option(
    "--all", "everything", is_flag=True, help="Show every thread, frame and rank that was gathered."
)
@options.as_json
@click.option(
    "--html",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write it as one web page that needs nothing else, to FILE or else to standard output.",
)
def explain(
    incident: str, socket: Path, state_dir: Path, everything: bool, as_json: bool, html: str | None
) -> None:
    """Explain an incident, given its id or a report file. By default the newest."""
    from rankwatch.cli.commands import lookup
    from rankwatch.present.terminal import incident as drawn
    from rankwatch.present.views.incident import EVERYTHING, USUAL

    if html is not None and as_json:
        raise click.UsageError("--html and --json cannot be used together")
    check_html_name(html, "incident")
    with explained():
        found = lookup.find_incident(incident, socket, state_dir)
    if html is not None:
        from rankwatch.present.html import incident_page

        write_file(html, incident_page(found, served=False))
    else:
        answer(as_json, found, drawn.explain(found, EVERYTHING if everything else USUAL))


@rankwatch.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--all", "everything", is_flag=True, help="Show every rank and frame.")
@options.as_json
def analyze(paths: tuple[Path, ...], everything: bool, as_json: bool) -> None:
    """Give the verdict on a job's logs and Flight Recorder dumps. Needs no torch and no sidecar.

    A PATH is a log, a dump, a folder or an archive of them, or - for standard input.
    """
    from rankwatch.cli.commands.analyze import print_analysis

    print_analysis(paths, everything, as_json)


@rankwatch.command()
@click.argument("pid", type=click.IntRange(1, 2**31 - 1), required=False)
@options.socket
@options.as_json
def doctor(pid: int | None, socket: Path, as_json: bool) -> None:
    """Say why a trainer is not being watched. Looks at this user's trainers, or only at PID."""
    from rankwatch.cli.commands.doctor import examine, listing

    results = examine(socket, pid)
    answer(as_json, {"checks": [result._asdict() for result in results]}, listing(results))
    sys.exit(any(result.state == "problem" for result in results))
