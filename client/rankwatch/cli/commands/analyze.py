"""`rankwatch analyze`."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from rankwatch.cli.log import say
from rankwatch.history.documents import to_document
from rankwatch.offline.analysis import Analysis, analyze_remains
from rankwatch.offline.dumps.files import Folder, read_dumps
from rankwatch.offline.inputs import STANDARD_INPUT, InputError, find_inputs
from rankwatch.offline.logs.attempts import Logs, read_logs
from rankwatch.present.terminal.drawing import BLANK, show, text
from rankwatch.present.terminal.incident import explain
from rankwatch.present.text import count, name_ranks
from rankwatch.present.views.incident import EVERYTHING, USUAL
from rankwatch.present.wording.phrases import quote

MAX_PROBLEMS_SHOWN = 20
MAX_FILES_NAMED = 3


def print_analysis(root: Path | Sequence[Path], everything: bool, as_json: bool) -> str | None:
    """Return why there is nothing to analyse, if that is so."""
    paths = [root] if isinstance(root, Path) else root
    try:
        folder, logs = _read(paths)
    except InputError as error:
        return str(error)
    problems = [*folder.problems, *logs.problems]
    for each in problems[:MAX_PROBLEMS_SHOWN]:
        say(f"warning: skipped {each.file}: {each.problem}")
    if more := problems[MAX_PROBLEMS_SHOWN:]:
        say(f"warning: skipped {count(len(more), 'more file')}; --json lists them")
    if not folder.dumps and not logs.attempt.shows_trouble and (not logs.files or folder.problems):
        for note in folder.notes:
            say(note)
        return f"no Flight Recorder dump or log can be read in {_list(list(map(_name, paths)))}"
    name = STANDARD_INPUT if str(paths[0]) == "-" else paths[0].resolve().name
    analysis = analyze_remains(name, folder, logs.attempt)
    notes = [*folder.notes, *analysis.notes, *_notes(logs, analysis)]
    heard = {*folder.dumps, *([] if folder.dumps else logs.attempt.ranks)}
    missing = sorted(set(range(analysis.world_size)) - heard)
    if as_json:
        document = {
            "incidents": [to_document(analysis.incident)] if analysis.incident else [],
            "ranks": sorted(heard),
            "missing_ranks": missing,
            "skipped_files": list(map(dataclasses.asdict, problems)),
            "logged_ranks": sorted(logs.attempt.ranks),
            "notes": notes,
            "all_clear": not analysis.incident and _is_complete(folder, logs, missing),
        }
        print(json.dumps(document, indent=2))
        return None
    lines = [text(_what_was_read(folder, logs, missing), "dim"), *map(text, notes)]
    show([*lines, BLANK])
    if analysis.incident:
        detail = EVERYTHING if everything else USUAL
        show(explain(analysis.incident, detail))
    else:
        show([text(_without_a_fault(folder, logs, missing))])
    return None


def _read(paths: Sequence[Path]) -> tuple[Folder, Logs]:
    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_watched) as bar:
        task = bar.add_task("Finding files", total=None)
        inputs = find_inputs(paths)
        bar.update(task, description="Reading dumps", total=inputs.dump_bytes or None)
        folder = read_dumps(inputs, partial(bar.advance, task))
        bar.remove_task(task)
        task = bar.add_task("Reading logs", total=sum(each.size for each in inputs.logs) or None)
        return folder, read_logs(inputs.logs, partial(bar.advance, task))


def _name(path: Path) -> str:
    return STANDARD_INPUT if str(path) == "-" else str(path)


def _list(names: Sequence[str]) -> str:
    more = len(names) - MAX_FILES_NAMED
    return ", ".join(names[:MAX_FILES_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _what_was_read(folder: Folder, logs: Logs, missing: Sequence[int]) -> str:
    ranks = len(logs.attempt.ranks)
    lacking = f"; none of {name_ranks(missing)}" if missing else ""
    if not folder.dumps:
        about = f", with lines about {count(ranks, 'rank')}{lacking}" if ranks else ""
        return f"Read {count(len(logs.files), 'log')}{about}."
    also = f" The logs have lines about {count(ranks, 'rank')}." if ranks else ""
    return f"Read the dumps of {count(len(folder.dumps), 'rank')}{lacking}.{also}"


def _notes(logs: Logs, analysis: Analysis) -> Iterator[str]:
    if logs.left_out:
        yield f"Judged the latest attempt that failed, and left out earlier ones in {_list(logs.left_out)}."
    if logs.launched_again:
        yield "The log goes on with another launch, of which it shows no failure."
    yield from (f"The log also says: {quote(remark)}" for remark in logs.attempt.remarks)
    if not (analysis.incident and analysis.incident.culprits):
        errors = dict.fromkeys(f"{each.type}: {quote(each.text)}" for each in logs.attempt.unowned_errors)
        yield from (f"A traceback that names no rank ends in {error}" for error in errors)


def _is_complete(folder: Folder, logs: Logs, missing: Sequence[int]) -> bool:
    return bool(folder.dumps) and not (folder.is_partial or missing or logs.attempt.shows_trouble)


def _without_a_fault(folder: Folder, logs: Logs, missing: Sequence[int]) -> str:
    if _is_complete(folder, logs, missing):
        return "No fault shows: the ranks agree, and none waits for another."
    if logs.attempt.is_cancelled:
        return (
            "The job was told to stop, and no rank is at fault for that. The log cannot show whether it was"
            " hanging by then."
        )
    if folder.dumps:
        return "What could be read shows no fault, but it is only part of the job: this is no all-clear."
    if logs.attempt.shows_trouble:
        return (
            "The job failed, but these lines do not show on which rank. Give all the logs of all its hosts."
        )
    return (
        "Found no timeout, failed exit or traceback of a rank. That is no all-clear: a job that hangs prints"
        " nothing until its timeout."
    )
