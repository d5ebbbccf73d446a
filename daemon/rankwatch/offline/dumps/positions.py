"""Works out how far a rank has got in a group for which its dump has no entry."""

from __future__ import annotations

from rankwatch.offline.dumps.records import Dump, Status

# A member can be this many rooted collectives behind what its peers have finished.
ROOTED_SLACK = 8


def statuses_by_group(dump: Dump) -> dict[str, Status]:
    """`pg_status` is keyed by the rank's own numbers for its groups, which only entries tie to names."""
    statuses = dump.statuses or {}
    ids = {entry.group: entry.group_id for entry in dump.entries}
    # Both count up as groups are made, so equally long lists pair in order.
    if len(statuses) == len(dump.groups) and all(name.isdecimal() and len(name) < 10 for name in dump.groups):
        in_order = dict(zip(sorted(dump.groups, key=int), sorted(statuses), strict=True))
        if ids.items() <= in_order.items():
            ids = in_order
    return {name: statuses[number] for name, number in ids.items() if number in statuses}


def position_in(dump: Dump, status: Status | None, plausible: range, has_messages: bool) -> int | None:
    """The last collective that the rank started. `plausible` is what its peers' entries leave open."""
    if status is not None:
        # Sends and receives write their own numbers into the same status.
        return max(status.enqueued, 0) if not has_messages or status.enqueued in plausible else None
    if dump.statuses is None:
        return 0 if has_whole_history(dump) else None
    named = {entry.group_id for entry in dump.entries}
    others = {max(each.enqueued, 0) for number, each in dump.statuses.items() if number not in named}
    if not others:  # a group has a status from its first operation on
        return 0 if 0 in plausible else None
    fitting = [number for number in others if number in plausible]
    return fitting[0] if len(fitting) == 1 else None


def has_whole_history(dump: Dump) -> bool:
    return bool(dump.entries) and dump.entries[-1].record == len(dump.entries) + dump.left_out - 1
