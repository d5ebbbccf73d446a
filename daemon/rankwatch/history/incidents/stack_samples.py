"""Finds where a straggler spends its extra time, from samples of its stack and of a peer's."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from rankwatch.present.wording.findings.pace import extra_time
from rankwatch.proto.v1.process_pb2 import Inspection

MAX_SAMPLES = 48  # of each rank
_FEWEST_SAMPLES = 6
# Standard deviations by which the two must differ at a place. It is tested after each sample.
_DEVIATIONS = 2.5


class StackSamples:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.conclusion = ""
        self._rounds = 0
        self._places: defaultdict[int, Counter[str]] = defaultdict(Counter)

    @property
    def wants_more(self) -> bool:
        return not self.conclusion and self._rounds < MAX_SAMPLES

    def add(self, inspection: Inspection) -> None:
        if not self.wants_more:
            return
        self._rounds += inspection.rank == self.rank
        frames = inspection.threads[0].frames if inspection.threads else []
        if frame := next((each for each in frames if not each.library), None):
            self._places[inspection.rank][
                f"{frame.short_file or frame.file}:{frame.line} in {frame.function}"
            ] += 1
        peers = {number: places for number, places in self._places.items() if number != self.rank}
        own, peer = self._places[self.rank], max(peers, key=lambda n: peers[n].total(), default=None)
        if peer is None or min(own.total(), peers[peer].total()) < _FEWEST_SAMPLES:
            return
        theirs = peers[peer]
        place = max(own, key=lambda each: own[each] / own.total() - theirs[each] / theirs.total())
        share = (own[place] + theirs[place]) / (own.total() + theirs.total())
        deviation = math.sqrt(share * (1 - share) * (1 / own.total() + 1 / theirs.total()))
        if own[place] / own.total() - theirs[place] / theirs.total() > _DEVIATIONS * deviation:
            counts = (own[place], own.total()), (theirs[place], theirs.total())
            self.conclusion = extra_time(self.rank, place, counts[0], peer, counts[1])
