"""The flags of `rankwatch analyze`."""

from __future__ import annotations

from pathlib import Path

import click

from rankwatch.cli.commands import options
from rankwatch.cli.commands.output import Problem


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--all", "everything", is_flag=True, help="Show every rank and frame.")
@options.as_json
def analyze(paths: tuple[Path, ...], everything: bool, as_json: bool) -> None:
    """Give the verdict on a job's logs and Flight Recorder dumps. Needs no torch and no sidecar.

    A PATH is a log, a dump, a folder or an archive of them, or - for standard input.
    """
    from rankwatch.cli.commands.analyze import print_analysis

    if problem := print_analysis(paths, everything, as_json):
        raise Problem(problem)
