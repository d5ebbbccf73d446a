"""Finds whose dump each file is, from the number that varies across the names and from the content."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from rankwatch.common.limits import MAX_WORLD_SIZE
from rankwatch.offline.dumps.records import Dump

_COPY_MARK = re.compile(r" ?\(\d+\)|[ _-]+copy( \d+)?\b|\.~\d+~|\.bz2$", re.IGNORECASE)
_NUMBER = re.compile(r"([a-z_]*?)[_=-]?([0-9]+)")
_SAYS_RANK = re.compile(r"(?<!local)(?<!local_)(?<!node)(?<!node_)rank$")
_SAYS_OTHER = re.compile(r"(attempt|try|restart|step|iter|iteration|epoch|pid)$")
_MAX_PLACES = 12
# Dumps of one rank that end this close together are not of two attempts.
_SAME_MOMENT_NS = 10 * 10**9

_Reading = list[int | None]  # a number for each file
_Possible = frozenset[int] | None  # None where the content does not tell


def find_ranks(names: Sequence[str], dumps: Sequence[Dump], others: Sequence[str]) -> list[int | str]:
    """For each of `names` and then of `others`, which cannot be read: the rank, or why it is not known."""
    sets: dict[int, frozenset[int]] = {}
    possible = [_possible_ranks(dump, sets) for dump in dumps]
    readings = _readings([*names, *others])
    reading = max(readings, key=lambda each: _merit(each, possible))
    local = max((_as_local_ranks(each, possible) for each in readings), key=_distinct)
    if _distinct(local) > _merit(reading, possible)[0]:
        reading = local + [None] * len(others)
    doubt = _doubt(names, dumps, reading, possible)
    ranks: list[int | str] = []
    for number, allowed in zip(reading, [*possible, *[None] * len(others)], strict=True):
        if allowed and len(allowed) == 1:
            ranks.append(min(allowed))
        elif number is None:
            ranks.append("neither its name nor its content tells its rank")
        elif doubt or not _fits(number, allowed):
            ranks.append(doubt or f"its name says rank {number}, which its groups do not hold")
        else:
            ranks.append(number)
    return ranks


def pattern(name: str) -> str:
    return re.sub(r"[0-9]+", "", _COPY_MARK.sub("", os.path.basename(name)))


def _possible_ranks(dump: Dump, sets: dict[int, frozenset[int]]) -> _Possible:
    """A rank lists only its own groups, and a message names its own place in one."""
    for entry in dump.entries:
        members = dump.groups.get(entry.group, ("", ()))[1]
        if entry.place is not None and entry.place < len(members) and entry.place != entry.peer:
            return frozenset([members[entry.place]])
    possible = None
    for members in sorted((members for _, members in dump.groups.values() if members), key=len):
        if id(members) not in sets:
            sets[id(members)] = frozenset(members)
        group = sets[id(members)]
        possible = group if possible is None or possible is group else possible & group
    return possible or None


def _readings(names: Sequence[str]) -> list[_Reading]:
    """The ways to take one number from each name, the likeliest first. torch puts the rank last."""
    said, in_name, in_path = [], [], []
    for name in names:
        parts = [_NUMBER.findall(part) for part in _COPY_MARK.sub("", name).lower().split("/")]
        found = [(label, int(digits[:20])) for part in parts for label, digits in part]
        said.append([number for label, number in found if _SAYS_RANK.search(label)])
        in_path.append([number for label, number in found if not _SAYS_OTHER.search(label)])
        in_name.append([int(digits[:20]) for label, digits in parts[-1] if not _SAYS_OTHER.search(label)])
    places = [(said, -1), (in_name, -1)]
    places += [(in_name, place) for place in range(_MAX_PLACES)]
    places += [(in_path, -1 - place) for place in range(_MAX_PLACES)]
    readings: list[_Reading] = []
    for numbers, place in places:
        reading = [each[place] if -len(each) <= place < len(each) else None for each in numbers]
        if reading not in readings:
            readings.append(reading)
    return readings


def _fits(number: int, possible: _Possible) -> bool:
    return number in possible if possible else number < MAX_WORLD_SIZE


def _merit(reading: _Reading, possible: Sequence[_Possible]) -> tuple[int, int]:
    pairs = zip(reading, possible, strict=False)
    fitting = [(number, each) for number, each in pairs if number is not None and _fits(number, each)]
    # Without a list of members, a process ID or a port would pass for a rank.
    likely = {number for number, each in fitting if each or number < 4 * len(possible) + 64}
    return len(likely), len(fitting)


def _distinct(reading: _Reading) -> int:
    return len(set(reading) - {None})


def _as_local_ranks(reading: _Reading, possible: Sequence[_Possible]) -> _Reading:
    """Numbers that start again on each host will do where each dump's groups leave one rank for them."""
    numbers = [number for number in reading[: len(possible)] if number is not None]
    per_host = len(set(numbers))
    if len(numbers) < len(possible) or per_host < 2 or max(numbers) >= per_host or per_host == len(numbers):
        return []
    ranks: _Reading = []
    for number, allowed in zip(numbers, possible, strict=True):
        if len(found := [rank for rank in allowed or () if rank % per_host == number]) != 1:
            return []
        ranks += found
    return ranks


def _doubt(names: Sequence[str], dumps: Sequence[Dump], reading: _Reading, possible: list[_Possible]) -> str:
    """Why the best reading is still not to be believed, if that is so."""
    numbered = [each for each in zip(reading, possible, dumps, names, strict=False) if each[0] is not None]
    wrong = sum(not _fits(number or 0, allowed) for number, allowed, _, _ in numbered)
    if 2 * wrong > len(numbered) or (wrong and 0 not in reading):
        return "the numbers in the files' names are not the ranks that their groups list"
    times: dict[tuple[int, bool], dict[str, int]] = defaultdict(dict)
    for number, _, dump, name in numbered:
        times[number or 0, dump.is_gloo][_COPY_MARK.sub("", name)] = dump.newest_ns
    shared = [sorted(each.values()) for each in times.values() if len(each) > 1]
    if not shared or 2 * len(shared) < len(times):
        return ""
    if world := max((len(members) for dump in dumps for _, members in dump.groups.values()), default=0):
        are_others = 2 * (max(number for number, _ in times) + 1) <= world
    else:
        are_others = any(0 < each[-1] - each[-2] < _SAME_MOMENT_NS for each in shared)
    advice = (
        "several files give the same rank, so their names may hold local ranks: put the global rank in each"
    )
    return advice if are_others else ""
