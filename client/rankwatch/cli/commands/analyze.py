"""`rankwatch analyze`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from rankwatch.cli.render import explanation, terminal
from rankwatch.cli.render.log import say
from rankwatch.daemon.evaluate.dumps import analyze
from rankwatch.daemon.sources.dumps.files import DumpError, read_folder
from rankwatch.proto.documents import to_document
from rankwatch.proto.text import count, name_ranks

MAX_PROBLEMS_SHOWN = 20


def print_analysis(root: Path, everything: bool, as_json: bool) -> str | None:
    """Return why there is nothing to analyse, if that is so."""
    try:
        folder = read_folder(root)
    except DumpError as error:
        return str(error)
    for each in folder.problems[:MAX_PROBLEMS_SHOWN]:
        say(f"warning: skipped {each.file}: {each.problem}")
    if more := folder.problems[MAX_PROBLEMS_SHOWN:]:
        say(f"warning: skipped {count(len(more), 'more file')}; --json lists them")
    if not folder.dumps:
        return f"no Flight Recorder dump can be read in {root}: a pickle or JSON with its rank in its name"
    job, incidents = analyze(root, folder)
    missing = sorted(set(range(job.world_size)) - set(folder.dumps))
    if as_json:
        document = {
            "incidents": list(map(to_document, incidents)),
            "ranks": sorted(folder.dumps),
            "missing_ranks": missing,
            "skipped_files": list(map(dataclasses.asdict, folder.problems)),
        }
        print(json.dumps(document, indent=2))
        return None
    lacking = f"; none of {name_ranks(missing)}" if missing else ""
    lines = [
        terminal.text(f"Read the dumps of {count(len(folder.dumps), 'rank')}{lacking}.", "dim"),
        terminal.BLANK,
    ]
    terminal.show(lines)
    for incident in incidents:
        terminal.show(
            explanation.explain(incident, explanation.EVERYTHING if everything else explanation.USUAL)
        )
    if not incidents:
        terminal.show([terminal.text("No fault shows: the ranks agree, and none waits for another.")])
    return None
