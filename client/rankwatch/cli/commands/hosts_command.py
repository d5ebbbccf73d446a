"""The flags of `rankwatch hosts`."""

from __future__ import annotations

import dataclasses
import re
import time
from pathlib import Path

import click

from rankwatch.cli.commands import options
from rankwatch.cli.commands.output import answer, explained
from rankwatch.cli.log import say

# A job reports its own host's name, and the list goes into a shell line.
_PLAIN_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")


@click.command()
@click.argument("folders", metavar="[FOLDER]...", nargs=-1, type=options.PATH)
@options.socket
@options.state_dir
@click.option("--since", type=options.DURATION, default="7d", show_default=True, help="How far back to look.")
@click.option(
    "--exclude-list",
    is_flag=True,
    help="Print only the hosts with hardware evidence or with faults in several jobs, for sbatch --exclude.",
)
@click.option(
    "--min-jobs", type=click.IntRange(2), default=3, show_default=True, help="How many jobs are several."
)
@click.option(
    "--owner",
    metavar="[NAMESPACE/]USER",
    default="",
    help="Make the list for this owner, whose jobs' evidence then needs no other's. By default yourself.",
)
@options.as_json
def hosts(
    folders: tuple[Path, ...],
    socket: Path,
    state_dir: Path,
    since: float,
    exclude_list: bool,
    min_jobs: int,
    owner: str,
    as_json: bool,
) -> None:
    """Rank hosts by incidents and lost time across jobs.

    Reads the report folders and state folders in each FOLDER, or else what this host's sidecar knows.
    """
    from rankwatch.cli.commands.lookup import find_archive
    from rankwatch.history.host_ranking import rank_hosts
    from rankwatch.history.owners import is_called
    from rankwatch.present.names import is_own
    from rankwatch.present.terminal.listings import host_list

    if exclude_list and as_json:
        raise click.UsageError("--exclude-list and --json cannot be used together")
    start = max(time.time() - since, 0)
    with explained():
        archive = find_archive(folders, socket, state_dir, start)
    records = rank_hosts(
        archive.incidents,
        archive.reports,
        min_jobs,
        lambda each: is_called(each, owner) if owner else archive.is_all_own or is_own(each),
    )
    if exclude_list:
        click.echo(",".join(sorted(each.host for each in records if each.exclude and _is_plain(each.host))))
    else:
        answer(
            as_json,
            {"since": start, "hosts": list(map(dataclasses.asdict, records))},
            host_list(records, start),
        )


def _is_plain(host: str) -> bool:
    if not (is_plain := bool(_PLAIN_HOST_NAME.fullmatch(host))):
        say(f"warning: {host!r} is left out of the list, as it is no plain host name")
    return is_plain
