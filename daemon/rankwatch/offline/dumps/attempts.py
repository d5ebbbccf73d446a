"""Keeps the dumps of the latest attempt, since a retry writes into the same folder.

Time alone cannot tell, as hosts' clocks may differ and a rank that hangs stops early. So dumps that end at
different times are taken for one attempt unless something else speaks against it.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.offline.dumps.groups import GroupKey, GroupTable
from rankwatch.offline.dumps.positions import ROOTED_SLACK, statuses_by_group
from rankwatch.offline.dumps.records import Dump, signature_of
from rankwatch.present.text import duration

# Dumps that end no further apart than this, or than their timeout, are of one attempt.
_GAP_SECONDS = 60.0
_UNFITTING = "from another attempt or moment, since the counts of collectives do not fit the others"


class _Position(NamedTuple):
    started: int
    finished: int
    # All members must have started this one. The last that retired does not count, as it may have failed.
    started_by_all: int


@dataclass
class Attempt:
    dumps: list[Dump] = field(default_factory=list)
    left_out: list[tuple[list[Dump], str]] = field(default_factory=list)  # and why
    other_times: list[tuple[list[Dump], str]] = field(default_factory=list)  # kept, and how far off they are
    superseded: list[Dump] = field(default_factory=list)  # by a later dump of the same rank and attempt
    is_consistent: bool = True


def latest_attempt(dumps: Sequence[Dump]) -> Attempt:
    evidence, attempt = _Evidence(dumps), Attempt()
    periods = [_last_round(period, evidence, attempt) for period in _periods(dumps)]
    kept: list[list[Dump]] = []
    bounds, ranks = _Bounds(evidence), set[int]()
    for period in periods:
        if kept and (
            ranks.intersection(dump.rank for dump in period)
            or any(map(bounds.contradict, period))
            or _was_written_earlier(period, kept[0])
        ):
            attempt.left_out.append((period, f"from an earlier attempt, {_apart(period, kept[0])}"))
        else:
            kept.append(period)
            bounds.add(period)
            ranks.update(dump.rank for dump in period)
    _settle_other_times(kept, evidence, attempt)
    # A dump without entries has no time, and only its counters place it.
    bounds = _Bounds(evidence, attempt.dumps)
    timeless = [dump for dump in dumps if not dump.newest_ns]
    unfitting = {dump for dump in timeless if bounds.contradict(dump)}
    fitting = [dump for dump in timeless if dump not in unfitting]
    if len({dump.rank for dump in unfitting} - ranks) > len(attempt.dumps) + len(fitting):
        unfitting, attempt.dumps, fitting = set(attempt.dumps), [], timeless
    if unfitting:
        attempt.left_out.append((list(unfitting), _UNFITTING))
    attempt.dumps += fitting
    attempt.is_consistent = not any(map(_Bounds(evidence, fitting).contradict, fitting))
    return attempt


def _periods(dumps: Sequence[Dump]) -> list[list[Dump]]:
    """The newest first."""
    periods: list[list[Dump]] = []
    for dump in sorted((dump for dump in dumps if dump.newest_ns), key=_age):
        gap = min(dump.entries[-1].timeout or _GAP_SECONDS, _GAP_SECONDS)
        if not periods or periods[-1][-1].newest_ns - dump.newest_ns > gap * 1e9:
            periods.append([])
        periods[-1].append(dump)
    return periods


def _age(dump: Dump) -> tuple[int, float]:
    return -dump.newest_ns, -dump.written_at


def _last_round(period: list[Dump], evidence: _Evidence, attempt: Attempt) -> list[Dump]:
    """Of dumps that end together, each rank's last, unless it was written before the others' last."""
    newest = {dump.rank: dump for dump in reversed(period)}
    older = [dump for dump in period if newest[dump.rank] is not dump]
    attempt.superseded += older
    bounds = _Bounds(evidence, list(newest.values()))
    behind = {dump for dump in newest.values() if bounds.is_far_behind(dump)}
    # Where most ranks dumped twice, a rank's only dump may be of the first round.
    twice = {dump.rank for dump in older}
    if 2 * len(twice) > len(newest) and older[0].newest_ns < min(newest[rank].newest_ns for rank in twice):
        behind.update(dump for dump in newest.values() if dump.newest_ns <= older[0].newest_ns)
    if len(behind) == len(newest):
        behind.clear()
    if behind:
        attempt.left_out.append((list(behind), _UNFITTING))
    return [dump for dump in period if newest[dump.rank] is dump and dump not in behind]


def _was_written_earlier(period: list[Dump], latest: list[Dump]) -> bool:
    """A rank that hangs stops early, but writes its dump with the others."""
    written = max(dump.written_at for dump in period)
    lead = min(dump.written_at for dump in latest) - written
    gap = (latest[-1].newest_ns - period[0].newest_ns) / 1e9
    timeout = max(dump.entries[-1].timeout for dump in period)
    return written > 0 and lead > max(gap / 2, timeout, _GAP_SECONDS)


def _settle_other_times(periods: list[list[Dump]], evidence: _Evidence, attempt: Attempt) -> None:
    """A job may fail at the same place twice. A clock is a whole host's, so a lone dump is not excused."""
    most = max(periods, key=len, default=[])
    is_usual = len(periods) > 1 and len(most) > max(sum(map(len, periods)) / 2, 2)
    times = evidence.times(most) if is_usual else {}
    for period in periods:
        own = evidence.times(period) if is_usual and period is not most else {}
        offsets = [abs(own[key] - times[key]) / 1e9 for key in own.keys() & times.keys()]
        if offsets and statistics.median(offsets) > max(period[0].entries[-1].timeout, _GAP_SECONDS):
            if len(period) == 1:
                why = f"the same collectives, but {_apart(period, most)}: another attempt, or a wrong clock"
                attempt.left_out.append((period, why))
                continue
            attempt.other_times.append((period, _apart(period, most)))
        attempt.dumps += period


def _apart(period: list[Dump], others: list[Dump]) -> str:
    seconds = (others[0].newest_ns - period[0].newest_ns) / 1e9
    return f"{duration(abs(seconds))} {'before' if seconds > 0 else 'after'} the others"


class _Evidence:
    """How far each dump has got in each of its groups."""

    def __init__(self, dumps: Sequence[Dump]) -> None:
        self.table = GroupTable(dumps)
        used = {(self.table.key(d, e.group), e.is_message) for d in dumps for e in d.entries}
        with_messages = {key for key, is_message in used if is_message}
        self.only_collectives = {key for key, _ in used} - with_messages
        self.positions = {dump: self._positions(dump, with_messages) for dump in dumps}

    def times(self, dumps: list[Dump]) -> dict[tuple[GroupKey, int], int]:
        return {
            (self.table.key(dump, entry.group), entry.sequence): entry.created_ns
            for dump in dumps
            for entry in dump.entries
            if not entry.is_message and entry.name != "coalesced"
        }

    def _positions(self, dump: Dump, with_messages: set[GroupKey]) -> dict[GroupKey, _Position]:
        found = {
            name: _Position(max(status.enqueued, 0), min(status.completed, status.enqueued), 0)
            for name, status in statuses_by_group(dump).items()
            # Messages write their own numbers into the same status.
            if self.table.key(dump, name) not in with_messages
        }
        finished = {e.group: e for e in dump.entries if e.finished and not e.is_message}
        for name, last in {entry.group: entry.sequence for entry in dump.entries}.items():
            done = finished.get(name)
            by_all = min(done.sequence, last) - 1 if done and signature_of(done).needs_everyone else 0
            found[name] = _Position(last, min(found[name].finished, last) if name in found else 0, by_all)
        # Without its members, a name may stand for several groups.
        keys = {name: self.table.key(dump, name) for name in found}
        return {key: found[name] for name, key in keys.items() if key.variant >= 0 or name == "0"}


class _Bounds:
    """What some dumps together say of each group: the least started, and the most finished."""

    def __init__(self, evidence: _Evidence, dumps: Sequence[Dump] = ()) -> None:
        self._evidence = evidence
        self._groups: dict[GroupKey, _Position] = {}
        self._worlds: set[int] = set()
        self.add(dumps)

    def add(self, dumps: Sequence[Dump]) -> None:
        for dump in dumps:
            self._worlds |= _world_sizes(dump)
            for key, own in self._evidence.positions[dump].items():
                known = self._groups.get(key, own)
                self._groups[key] = _Position(
                    min(known.started, own.started),
                    max(known.finished, own.finished),
                    max(known.started_by_all, own.started_by_all),
                )

    def contradict(self, dump: Dump) -> bool:
        """No member finishes collectives that another has not started."""
        if self._worlds and not _world_sizes(dump) <= self._worlds:
            return True
        hints = 0
        for key, own in self._evidence.positions[dump].items():
            if known := self._groups.get(key):
                lead = max(own.finished - known.started, known.finished - own.started)
                if own.started_by_all > known.started or known.started_by_all > own.started:
                    return True
                if lead > ROOTED_SLACK and key in self._evidence.only_collectives:
                    return True
                # One group's counters may be those of messages that have all finished.
                hints += lead > 1
        return hints > 1

    def is_far_behind(self, dump: Dump) -> bool:
        positions = self._evidence.positions[dump]
        keys = {self._evidence.table.key(dump, entry.group) for entry in dump.entries} & positions.keys()
        return any(
            max(self._groups[key][1:]) > positions[key].started + ROOTED_SLACK
            for key in keys & self._evidence.only_collectives
        )


def _world_sizes(dump: Dump) -> set[int]:
    return {len(members) for description, members in dump.groups.values() if description == "default_pg"} - {
        0
    }
