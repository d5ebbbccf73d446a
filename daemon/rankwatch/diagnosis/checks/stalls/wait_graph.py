"""The graph of who waits for whom, over all groups, sends and receives.

Its nodes are ranks and points. A rank points at the point it waits in, and a point at the members
that hold it up, which keeps the graph linear in the size of the job. A rank whose GPU has not reached its
operation has a point of its own, which leads nowhere.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import Ranks, WaitLink
from rankwatch.diagnosis.checks.waits import (
    Attendance,
    Certainty,
    Wait,
    attendance,
    is_finished_by_a_peer,
    is_unreached,
)
from rankwatch.diagnosis.model import graph
from rankwatch.diagnosis.model.classes import ranks_in, with_followers
from rankwatch.diagnosis.model.snapshot import ChannelKind, Operation, State


@dataclass(eq=False)
class WaitPoint:
    """One operation, and the ranks that wait in it."""

    operation: Operation
    waits: dict[int, Wait] = field(default_factory=dict)
    attendance: Attendance = field(default_factory=Attendance)
    is_on_the_gpu: bool = False  # its one rank waits for its own GPU to get there

    @cached_property
    def waiters(self) -> Ranks:
        """With those that they stand for."""
        return ranks_in(wait.operation for wait in self.waits.values())

    def order(self) -> tuple[int, int, float]:
        """The most waited in first. Ties are broken, or a summary would name now one and now another."""
        first = min(self.waits)
        return -len(self.waiters), first, self.waits[first].operation.started_at

    @property
    def is_any_source(self) -> bool:
        return self.operation.channel.kind is ChannelKind.ANY_SOURCE

    @property
    def is_exact(self) -> bool:
        """Those whom it points at are surely the ones that hold it up."""
        channel = self.operation.channel
        return channel.aligned or channel.kind is ChannelKind.PAIR


Node = int | WaitPoint

MAX_LINKS = 64

_GIVING_UP = (FailureCode.TIMEOUT, FailureCode.ABORTED, FailureCode.REMOTE)


def _is_sure(source: Node, target: Node) -> bool:
    if isinstance(source, WaitPoint):
        return source.is_exact
    return isinstance(target, WaitPoint) and target.waits[source].certainty is not Certainty.OVERTAKEN


class WaitGraph:
    def __init__(self, context: CheckContext, waits: dict[int, list[Wait]]) -> None:
        self._moment = context
        self.waits = waits
        # Each node's neighbours, as ordered sets.
        self._awaited: defaultdict[Node, dict[Node, None]] = defaultdict(dict)
        self._awaiting: defaultdict[Node, dict[Node, None]] = defaultdict(dict)
        points: dict[object, WaitPoint] = {}
        self._not_waited_in: set[Wait] = set()
        self._point_of: dict[Operation, WaitPoint] = {}
        for rank, own in sorted(waits.items()):  # so that a point is named after its lowest rank's call
            for wait in own:
                operation = wait.operation
                key = operation.channel, operation.sequence if operation.channel.aligned else 0
                on_the_gpu = is_unreached(operation)
                point = self._point_of[operation] = points.setdefault(
                    rank if on_the_gpu else key, WaitPoint(operation, is_on_the_gpu=on_the_gpu)
                )
                point.waits[rank] = wait
                self._add(rank, [point])
        for point in (each for each in points.values() if not each.is_on_the_gpu):
            gave_up_at = min(math.inf if wait.until is None else wait.until for wait in point.waits.values())
            point.attendance = attendance(context.job, point.operation, gave_up_at)
            self._add(point, self._holding_up(point))
        for rank, own in waits.items():
            self._narrow_batch(rank, [wait for wait in own if wait.operation.batch])

    def held_by(self, targets: Iterable[Node]) -> set[int]:
        """The ranks among the targets, and all that wait for any target."""
        return with_followers(self._moment.job, set(ranks_among(self.upstream(targets))))

    def point_of(self, wait: Wait) -> WaitPoint:
        return self._point_of[wait.operation]

    def awaited(self, point: WaitPoint) -> Ranks:
        return ranks_among(self._awaited[point])

    def awaiting(self, rank: int) -> list[WaitPoint]:
        return points_among(self._awaiting[rank])

    def downstream(self, sources: Iterable[Node], exact_only: bool = False) -> list[Node]:
        """The sources and all that they wait for, nearest first."""
        return graph.reached(sources, self._sure_edges if exact_only else self._awaited)

    @cached_property
    def _sure_edges(self) -> dict[Node, dict[Node, None]]:
        return {node: {n: None for n in each if _is_sure(node, n)} for node, each in self._awaited.items()}

    def upstream(self, targets: Iterable[Node]) -> set[Node]:
        """The targets and all that wait for them."""
        return set(graph.reached(targets, self._awaiting))

    def ends(self, sources: Iterable[Node]) -> list[set[Node]]:
        """Where the waits from these nodes lead: each a single node, or a cycle with no way out."""
        return list(graph.ends(self.downstream(sources), self._awaited, self._awaiting))

    def chain(self, targets: Iterable[Node]) -> tuple[WaitLink, ...]:
        """The waits nearest to the targets, farthest first."""
        layers, links = [], 0
        for layer in graph.layers(targets, self._awaiting):
            layers.append(layer)
            if (links := links + len(points_among(layer))) >= MAX_LINKS:
                break
        return tuple(
            WaitLink(point.waiters, self.awaited(point) or tuple(point.attendance.unheard), point.operation)
            for layer in reversed(layers)
            for point in sorted(points_among(layer), key=lambda point: (point.waiters, point.order()))
            if not point.is_on_the_gpu
        )

    def _add(self, waiter: Node, awaited: Iterable[Node]) -> None:
        for node in awaited:
            self._awaited[waiter][node] = self._awaiting[node][waiter] = None

    def _narrow_batch(self, rank: int, batch: list[Wait]) -> None:
        """A batch ends as one, so its parts that nobody holds up are not what the rank waits in."""
        points = {self.point_of(wait) for wait in batch}
        free = {m for m in points if not self._awaited[m] and not m.attendance.unheard}
        if free != points:
            for point in free:
                del self._awaited[rank][point], self._awaiting[point][rank]
                self._not_waited_in.update(w for w in batch if self.point_of(w) is point)

    def is_waited_in(self, wait: Wait) -> bool:
        return wait not in self._not_waited_in

    def _holding_up(self, point: WaitPoint) -> list[int]:
        ranks, found = self._moment.job.ranks, point.attendance
        others = [member for member in found.present if member not in point.waits]
        # A lost peer is one that has gone or failed, not one that merely had not arrived yet.
        failures = [wait.operation.failure for wait in point.waits.values()]
        if all(failure and failure.code not in _GIVING_UP for failure in failures):
            errors = self._moment.errors
            return [m for m in (*found.missing, *others) if ranks[m].departure or m in errors]
        return found.missing + [member for member in others if self._is_held(member, found.present[member])]

    def _is_held(self, member: int, theirs: Operation | None) -> bool:
        """It has enqueued the operation, but cannot get to it."""
        rank = self._moment.job.ranks[member]
        if theirs is None:
            return not self._moment.hears(rank) or any(track.has_unknown_pending for track in rank.tracks)
        if theirs.state in (State.FINISHED, State.UNOBSERVED):
            return False
        if is_unreached(theirs):
            return True
        earlier = not is_finished_by_a_peer(theirs) and any(
            wait.operation.queued_at < theirs.queued_at for wait in self.waits.get(member, ())
        )
        return earlier or (theirs.state is State.PENDING and (rank.stopped or not self._moment.hears(rank)))


def ranks_among(nodes: Iterable[Node]) -> Ranks:
    return tuple(sorted(node for node in nodes if isinstance(node, int)))


def points_among(nodes: Iterable[Node]) -> list[WaitPoint]:
    return [node for node in nodes if isinstance(node, WaitPoint)]
