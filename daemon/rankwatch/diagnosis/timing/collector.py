"""Gathers the members' durations of each operation, until all are in."""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from operator import itemgetter
from typing import NamedTuple

from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, OperationBlock, Track
from rankwatch.proto.ring import WAITED

MAX_INCOMPLETE = 4_096  # for each channel
MAX_INCOMPLETE_AFAR = 64  # where some members report by way of other hosts, or not at all
MAX_UNSETTLED = 65_536

_BRIEF_SECONDS = 0.001
_UNSAMPLED = 25  # operations between two checks
_LONGEST_PERIOD = 32
_SECONDS, _BLOCKING = itemgetter(1), itemgetter(3)


class Timing(NamedTuple):
    """One rank's part in one operation."""

    rank: int
    seconds: float
    elsewhere: float  # spent in other channels since its previous operation on this one
    blocking: bool  # the rank did nothing else meanwhile
    step: int
    signature: Signature
    polled: bool = False  # its end was found by polling
    weight: int = 1  # the operations that it stands for
    excused: bool = False  # a checkpoint or an expected wait held the rank
    span: float = 0.0  # where `seconds` is only the rank's wait for it, the time since its call
    may_inherit: bool = False  # the rank also waits for other ranks, in operations that are not timed


TimingCopy = tuple[Channel, int, Timing, float]  # with its sequence number, and when it ended
# A Timing's fields. A plain tuple takes a tenth of the time to make, and most are never looked at.
Row = tuple[int, float, float, bool, int, Signature, bool, int, bool, float, bool]


@dataclass(slots=True, eq=False)
class TimedBlock:
    """One rank's timings of consecutive operations, as columns. Only those that are charged become rows."""

    track: Track
    operations: OperationBlock
    seconds: Sequence[float]
    flags: Sequence[int]
    left: range  # the sequence numbers that have not met the other members' yet
    elsewhere: Sequence[float] = ()

    def row(self, sequence: int) -> Row:
        at, operations = sequence - self.operations.first, self.operations
        blocking, step, signature = (
            self.flags[at] & WAITED != 0,
            operations.steps[at],
            operations.signatures[at],
        )
        rank = self.track.rank.number
        seconds, elsewhere = self.seconds[at], self.elsewhere[at]
        return rank, seconds, elsewhere, blocking, step, signature, not blocking, 1, False, 0.0, False

    def ended_at(self, sequence: int) -> float:
        return self.operations.ended_at[sequence - self.operations.first]

    def not_brief(self, sequences: range) -> list[int]:
        part = slice(sequences.start - self.operations.first, sequences.stop - self.operations.first)
        return [
            sequence
            for sequence, seconds, flags in zip(sequences, self.seconds[part], self.flags[part], strict=True)
            if seconds >= _BRIEF_SECONDS or not flags & WAITED
        ]


# Sequence numbers that every member has in a block, and those blocks.
_Overlap = tuple[Channel, range, list[TimedBlock]]


@dataclass(slots=True)
class OperationTimings:
    channel: Channel
    timings: list[Timing]
    at: float  # about when it ended


class TimingCollector:
    def __init__(self) -> None:
        self.copies: deque[TimingCopy] | None = None  # for the job's lead
        self.skips_until = NEVER  # an earlier sidecar has counted those
        self.is_patient = False  # some members' durations are held up
        self._complete: deque[tuple[float, Channel, dict[int, Row]]] = deque(maxlen=MAX_UNSETTLED)
        self._incomplete: defaultdict[Channel, dict[int, dict[int, Row]]] = defaultdict(dict)
        self._blocks: dict[Channel, list[TimedBlock]] = {}

    def add(self, channel: Channel, sequence: int, timing: Row, at: float) -> None:
        # The last to arrive could be any member, so all must be seen.
        if not channel.aligned or at <= self.skips_until:
            return
        if self.copies is not None:
            self.copies.append((channel, sequence, Timing._make(timing), at))
        waiting = self._incomplete[channel]
        timings = waiting.get(sequence)
        if timings is None:
            timings = waiting[sequence] = {}
            if len(waiting) > MAX_INCOMPLETE_AFAR:
                _make_room(waiting, self.is_patient or len(channel.tracks) == len(channel.members))
        timings[timing[0]] = timing
        if len(timings) == len(channel.members):
            self._complete.append((at, channel, waiting.pop(sequence)))

    def forget(self, channels: set[Channel]) -> None:
        for channel in channels:
            self._incomplete.pop(channel, None)
            self._blocks.pop(channel, None)

    def add_block(self, block: TimedBlock) -> bool:
        """False if its rows must be added singly, as where other hosts have a part in the job."""
        channel = block.track.channel
        if not channel.aligned or self.copies is not None or len(channel.tracks) != len(channel.members):
            return False
        self._blocks[channel] = [*_within(self._blocks.get(channel, ()), MAX_UNSETTLED), block]
        return True

    def take_complete(self) -> Iterator[tuple[OperationTimings, int]]:
        """Each with the number that it stands for. Of very many, the brief ones are sampled."""
        overlaps = [overlap for channel in list(self._blocks) for overlap in self._line_up(channel)]
        count = len(self._complete) + sum(len(sequences) for _, sequences, _ in overlaps)
        period = min(count // _UNSAMPLED + 1, _LONGEST_PERIOD)
        chosen: list[tuple[float, Channel, Collection[Row], int]] = []
        for at, channel, by_rank in self._complete:
            rows = by_rank.values()
            brief = period > 1 and max(map(_SECONDS, rows)) < _BRIEF_SECONDS and all(map(_BLOCKING, rows))
            if not brief or random.random() * period < 1:
                chosen.append((at, channel, rows, period if brief else 1))
        self._complete.clear()
        for channel, sequences, blocks in overlaps:
            not_brief = {sequence for each in blocks for sequence in each.not_brief(sequences)}
            chosen += [
                (
                    blocks[0].ended_at(n),
                    channel,
                    [s.row(n) for s in blocks],
                    1 if n in not_brief else period,
                )
                for n in sequences
                if n in not_brief or random.random() * period < 1
            ]
        for at, channel, timings, stands_for in sorted(chosen, key=itemgetter(0)):
            yield OperationTimings(channel, list(map(Timing._make, timings)), at), stands_for

    def _line_up(self, channel: Channel) -> Iterator[_Overlap]:
        """Goes as far as all members have finished. What only some have in a block is added singly."""
        blocks = self._blocks.pop(channel)
        until = min((track.finished for track in channel.tracks.values()), default=0) + 1
        cuts = {min(cut, until) for each in blocks for cut in (each.left.start, each.left.stop)}
        for first, stop in pairwise(sorted(cuts)):
            by_rank = {each.track.rank.number: each for each in blocks if first in each.left}
            if len(by_rank) == len(channel.members):
                yield channel, range(first, stop), list(by_rank.values())
            else:
                for each, sequence in product(by_rank.values(), range(first, stop)):
                    self.add(channel, sequence, each.row(sequence), each.ended_at(sequence))
        for each in blocks:
            each.left = range(max(each.left.start, until), each.left.stop)
        if waiting := _within(blocks, MAX_INCOMPLETE):
            self._blocks[channel] = waiting


def _within(blocks: Iterable[TimedBlock], limit: int) -> list[TimedBlock]:
    """Those with something left among the latest operations of a track that has not been replaced."""
    return [
        each
        for each in blocks
        if each.left
        and each.left.stop > each.track.finished - limit
        and each.track.channel.tracks.get(each.track.rank.number) is each.track
    ]


def _make_room(waiting: dict[int, dict[int, Row]], all_will_come: bool) -> None:
    while len(waiting) > (MAX_INCOMPLETE if all_will_come else MAX_INCOMPLETE_AFAR):
        del waiting[next(iter(waiting))]
