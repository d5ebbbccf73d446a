"""Folds coalesced batches. Their parts are recorded one by one, and only a closing entry ever retires."""

from __future__ import annotations

import itertools
from collections import defaultdict

from rankwatch.offline.dumps.records import Dump, Entry, Status


def steps_of(dump: Dump) -> list[list[Entry]]:
    """The rank's operations in order: each one entry, or the messages of one batch."""
    by_group = defaultdict(list)
    for entry in dump.entries:
        by_group[entry.group_id, entry.group, entry.backend].append(entry)
    steps = []
    for entries in by_group.values():
        status = (dump.statuses or {}).get(entries[0].group_id)
        # With nothing in its queue, whatever looks unfinished is a part of a batch.
        last = entries[-1]
        drained = last.is_message and status == Status(last.message_sequence, last.message_sequence)
        for _, alike in itertools.groupby(
            entries, key=lambda entry: (entry.sequence, entry.message_sequence)
        ):
            steps += _fold(list(alike), drained)
    return sorted(steps, key=lambda step: step[0].record)


def _fold(entries: list[Entry], drained: bool) -> list[list[Entry]]:
    last = entries[-1]
    closed = last.name == "coalesced" or (len(entries) > 1 and last.name.endswith("_coalesced"))
    parts = entries[:-1] if closed else entries
    # A dump of unfinished entries leaves out the closing one of a finished batch.
    finished = last.finished or drained or (len(parts) > 1 and not closed)
    for part in parts:
        part.finished = finished
    messages = [part for part in parts if part.is_message]
    collectives = [part for part in parts if not part.is_message]
    if len(collectives) > 1:  # one sequence number, and parts whose sizes may rightly differ
        collectives[0].name, collectives[0].dtype = "coalesced", ""
    return [step for step in (messages, collectives[:1]) if step]
