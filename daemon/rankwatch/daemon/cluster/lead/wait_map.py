"""Who waits for whom among all ranks of a very large job, and which few of them the checks need.

It is rough: a collective is taken to wait for every member that does not wait in it. It only chooses, and the
verdict rests on the details of those chosen. Nodes are plain numbers, since objects for 131,072 ranks take
seconds to make: a rank, or a point, which is numbered from the world size on.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rankwatch.diagnosis.model import graph
from rankwatch.proto.v1.peer_pb2 import Waits

MAX_ENDS = 64  # of each sort: unusual ranks, ranks that wait for nobody, and points that lack nobody
MAX_CYCLES = 4
MAX_CHOSEN = 512
MAX_WHOLE_CLASS = 8
# Members of all points together, for each rank of the job.
_MEMBERS_PER_RANK = 16
_NEAR_LAYERS = 6
_STEP = 1_024

_Result = TypeVar("_Result")
# Work that gives way now and then, so that the sidecar answers meanwhile.
Sliced = Generator[None, None, _Result]


@dataclass
class Choice:
    ranks: dict[int, None] = field(default_factory=dict)  # the most needed first
    alike: dict[tuple[int, int], tuple[int, ...]] = field(default_factory=dict)  # by rank and point key
    followers: dict[int, tuple[int, ...]] = field(default_factory=dict)
    waiting: Collection[int] = ()
    waiters: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by point key


class WaitMap:
    def __init__(self, world_size: int) -> None:
        self._size = world_size
        self._awaited: defaultdict[int, list[int]] = defaultdict(list)
        self._awaiting: defaultdict[int, list[int]] = defaultdict(list)
        self._points: dict[int, int] = {}  # by key
        self._keys: list[int] = []
        self._member_runs: list[Sequence[int]] = []
        self._classes: list[defaultdict[int, list[int]]] = []  # by call
        self._unusual: list[tuple[float, int]] = []

    def add(self, waits: Waits, own: Collection[int], offset: float) -> None:
        """Ranks that are not the host's own are passed over."""
        awaited, awaiting, size = self._awaited, self._awaiting, self._size
        for rank, peer in zip(waits.pair_ranks, waits.pair_peers, strict=False):
            if rank in own and peer < size:
                awaited[rank].append(peer)
                awaiting[peer].append(rank)
        for each in waits.classes:
            point = self._points.setdefault(each.point, size + len(self._keys))
            if point == size + len(self._keys):
                self._keys.append(each.point)
                self._member_runs.append(each.member_runs[:])
                self._classes.append(defaultdict(list))
            ranks = [rank for rank in each.ranks if rank in own]
            self._classes[point - size][each.call] += ranks
            awaiting[point] += ranks
            for rank in ranks:
                awaited[rank].append(point)
        if waits.unusual_ranks:
            told = zip(waits.unusual_since, waits.unusual_ranks, strict=False)
            self.add_unusual((since + offset, rank) for since, rank in told if rank in own and since == since)

    def add_unusual(self, since_and_rank: Iterable[tuple[float, int]]) -> None:
        self._unusual += since_and_rank

    def choose(self) -> Sliced[Choice]:
        yield from self._link_points()
        awaited, size = self._awaited, self._size
        waiters = {key: self._awaiting[point] for key, point in self._points.items()}
        choice = Choice(waiting=awaited, waiters=waiters)
        sinks, cycles = list[int](), list[set[int]]()
        for end in graph.ends(sorted({*awaited, *self._awaiting}), awaited, self._awaiting):
            if len(end) == 1:
                sinks += end
            elif len(cycles) < MAX_CYCLES:
                cycles.append(end)
        yield
        unusual = [rank for _, rank in sorted(self._unusual)[:MAX_ENDS]]
        points = sorted((node for node in sinks if node >= size), key=lambda node: -len(self._awaiting[node]))
        ends = [*unusual, *(node for node in sinks[:MAX_ENDS] if node < size), *points[:MAX_ENDS]]
        in_cycles = {node for cycle in cycles for node in cycle}
        for cycle in cycles:
            ends += sorted(cycle, reverse=True)[:MAX_CHOSEN]  # its points first
        yield
        yield from self._choose_near(choice, list(dict.fromkeys(ends)), in_cycles)
        yield from self._share_out(choice)
        return choice

    def _link_points(self) -> Sliced[None]:
        room, size = _MEMBERS_PER_RANK * self._size, self._size
        for index, runs in enumerate(self._member_runs):
            members: set[int] = set()
            for first, step, count in zip(runs[::3], runs[1::3], runs[2::3], strict=False):
                if 0 < count <= room and 0 <= first < size and 0 <= first + step * (count - 1) < size:
                    members.update(
                        range(first, first + (step or 1) * count, step or 1)[: count if step else 1]
                    )
                    room -= count
            if missing := members.difference(self._awaiting[size + index]):
                self._awaited[size + index] = sorted(missing)
                for rank in missing:
                    self._awaiting[rank].append(size + index)
            if index % _STEP == 0 or len(members) > _STEP:
                yield

    def _choose_near(self, choice: Choice, layer: list[int], in_cycles: Collection[int]) -> Sliced[None]:
        """A point is chosen whole, as one or two ranks of each of its classes."""
        seen, stood_for = set(layer), set[int]()
        for _ in range(_NEAR_LAYERS):
            following: list[int] = []
            for node in layer:
                if len(choice.ranks) >= MAX_CHOSEN:
                    return
                if node >= self._size:
                    following += self._choose_point(choice, node, in_cycles, stood_for)
                    yield
                elif node not in stood_for:
                    choice.ranks[node] = None
                    following += self._awaiting.get(node, ())[:MAX_CHOSEN]
            layer = [node for node in dict.fromkeys(following) if node not in seen]
            seen.update(layer)

    def _choose_point(
        self, choice: Choice, point: int, in_cycles: Collection[int], stood_for: set[int]
    ) -> list[int]:
        chosen: list[int] = []
        for ranks in itertools.islice(self._classes[point - self._size].values(), MAX_ENDS):
            for part in ([n for n in ranks if n in in_cycles], [n for n in ranks if n not in in_cycles]):
                part.sort()
                chosen += part[: MAX_WHOLE_CLASS if len(part) <= MAX_WHOLE_CLASS else 2]
                if len(part) > MAX_WHOLE_CLASS:
                    choice.alike[part[0], self._keys[point - self._size]] = tuple(part[2:])
                    stood_for.update(part[2:])
        choice.ranks.update(dict.fromkeys(chosen))
        return chosen

    def _share_out(self, choice: Choice) -> Sliced[None]:
        """Each rank that is not chosen follows the chosen one that stands for it, or else the nearest."""
        choice.alike = {
            key: tuple(n for n in ranks if n not in choice.ranks) for key, ranks in choice.alike.items()
        }
        owners = {rank: rank for rank in choice.ranks}
        for (rank, _), alike in choice.alike.items():
            owners.update(dict.fromkeys(alike, rank))
        yield
        followers = defaultdict(list)
        for layer in graph.layers(list(owners), self._awaiting):
            for node in layer:
                owner = owners[node]
                for other in self._awaiting.get(node, ()):
                    owners.setdefault(other, owner)
                if node < self._size and node != owner:
                    followers[owner].append(node)
            yield
        choice.followers = {rank: tuple(each) for rank, each in followers.items()}
