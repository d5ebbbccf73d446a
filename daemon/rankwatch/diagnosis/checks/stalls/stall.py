"""Waits that have lasted too long, and what the findings about them have in common."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.doubt import Blame, Doubt, named_in
from rankwatch.diagnosis.checks.finding import Finding, Ranks, Side
from rankwatch.diagnosis.checks.patience import ASSUMED_TIMEOUT
from rankwatch.diagnosis.checks.stalls.links import may_share_a_link
from rankwatch.diagnosis.checks.stalls.wait_graph import Node, WaitGraph, points_among, ranks_among
from rankwatch.diagnosis.checks.waits import Certainty, Wait, is_unreached, timeout_of
from rankwatch.diagnosis.model.snapshot import NEVER

# In stall thresholds.
START_UP_PATIENCE = 6
# Relays look for ranks that are starting once a second.
_STARTING_SEEN_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Stalled(Finding):
    # Ranks that ended in an operation past its timeout. A watchdog can abort before the hooks see the error.
    past_timeout: Side | None = None


_Stalled = TypeVar("_Stalled", bound=Stalled)


def has_stalled(context: CheckContext, wait: Wait) -> bool:
    if is_unreached(wait.operation):  # so the rank computes, and waits for nobody
        return False
    if wait.certainty is Certainty.OVERTAKEN or (wait.timed_out and not wait.was_mostly_suspended):
        return wait.certainty is not Certainty.OVERTAKEN
    if wait.until is not None and context.is_cancelled(wait.until):
        return False
    return wait.seconds(context.horizon) >= context.job.stall_after and not _is_starting_up(context, wait)


def _is_starting_up(context: CheckContext, wait: Wait) -> bool:
    job, operation = context.job, wait.operation
    if operation.channel.group or operation.sequence > 1 or wait.until is not None or job.is_reinitialised:
        return False
    if (
        context.horizon - (job.ranks[operation.rank].activity.peers_starting_at or NEVER)
        < _STARTING_SEEN_SECONDS
    ):
        return True
    # Nothing shows how far another host's ranks have got.
    only_remote_ones_lack = len(job.ranks) < job.world_size and job.expected <= job.ranks.keys()
    return only_remote_ones_lack and wait.seconds(context.horizon) < START_UP_PATIENCE * job.stall_after


class Stall:
    def __init__(self, context: CheckContext, graph: WaitGraph, stalled: list[Wait]) -> None:
        self.context = context
        self.graph = graph
        self.sources: list[Node] = list(
            dict.fromkeys(graph.point_of(w) for w in stalled if graph.is_waited_in(w))
        )
        self.ends = graph.ends(self.sources)
        self.longest = max(wait.seconds(context.horizon) for wait in stalled)
        given_up = [wait for wait in stalled if wait.until is not None]
        self._given_up = given_up
        self.gave_up = bool(given_up)
        self.timed_out = any(wait.timed_out for wait in given_up)
        self.past_half_timeout = any(
            2 * wait.seconds(context.horizon) >= (timeout_of(wait.operation) or ASSUMED_TIMEOUT)
            for wait in stalled
        )
        timeouts = ((timeout_of(wait.operation), wait) for wait in stalled)
        # A backend's clock runs from the call, also while its process does not.
        self.seconds_to_timeout = min(
            (wait.operation.started_at + timeout - context.now for timeout, wait in timeouts if timeout),
            default=None,
        )
        # Ranks are judged as they were when the first of them gave up, which may be before the threshold.
        self.judged_at = min((wait.until for wait in given_up if wait.until), default=context.horizon)
        self.patience = min([context.job.stall_after, *(wait.seconds(0) / 2 for wait in given_up)])

    @cached_property
    def behind_one_link(self) -> set[int]:
        """Ranks at the ends that seem to wait for nobody, but may all be held by one failed link."""
        ends = [node for end in self.ends if len(end) == 1 for node in end]
        unreached = (point.operation.rank for point in points_among(ends) if point.is_on_the_gpu)
        return may_share_a_link(self.context.job, {*ranks_among(ends), *unreached})

    def unproven(self, numbers: Ranks) -> Doubt | None:
        """What keeps the source from proving that these ranks wait for nobody else."""
        job = self.context.job
        if job.coverage.excerpted.isdisjoint(numbers):
            return None
        if not job.coverage.members:
            return Doubt.UNKNOWN_MEMBERS
        # If all the others are known to wait, there is nobody that it could be waiting for.
        others = (rank for rank in job.ranks.values() if rank.number not in numbers)
        all_wait = all(rank.failed or any(track.pending for track in rank.tracks) for rank in others)
        is_alone = len(numbers) == 1 and len(job.ranks) == job.world_size
        return None if all_wait and is_alone else Doubt.UNKNOWN_GROUPS

    def finding(
        self, sort: type[_Stalled], targets: Collection[Node], blamed: Blame, **facts: Any
    ) -> _Stalled:
        late = [wait.operation for wait in self._given_up if wait.timed_out and not wait.operation.failure]
        ended = tuple(operation.rank for operation in late if operation.channel is late[0].channel)
        return sort(
            critical=facts.pop("critical", False) or self.gave_up or self.past_half_timeout,
            final=self.gave_up,
            waiting=tuple(sorted(self.graph.held_by(targets).difference(named_in(blamed)))),
            waited_seconds=self.longest,
            chain=self.graph.chain(targets),
            past_timeout=Side(ended, late[0]) if late else None,
            **blamed,
            **facts,
        )
