"""Charges the waits and hangs of one attempt to ranks and their hosts."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from rankwatch.common.limits import MAX_LOSSES
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.diagnosis.timing.timeline import LEAST_LOSS_SECONDS, MAX_CULPRITS, Cause, Timeline
from rankwatch.proto.v1.attempt_pb2 import Attempt, HostLoss, RankLoss


class LossAccount:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._hosts: dict[int, str] = {}  # of culprits, which a lead that screens forgets
        self._lasting_hangs: dict[tuple[int, ...], float] = {}  # by culprits, a time within it

    def note_hosts(self, culprits: Collection[int], job: Job) -> None:
        self._hosts |= {
            number: job.ranks[number].placement.host for number in culprits if number in job.ranks
        }

    def note_hang(self, culprits: tuple[int, ...], at: float) -> None:
        self._lasting_hangs.pop(culprits, None)
        self._lasting_hangs[culprits] = at
        if len(self._lasting_hangs) > MAX_CULPRITS:
            del self._lasting_hangs[next(iter(self._lasting_hangs))]

    def note_recovery(self, culprits: Collection[int]) -> None:
        self._lasting_hangs = {
            own: at for own, at in self._lasting_hangs.items() if set(own).isdisjoint(culprits)
        }

    def fill(
        self, attempt: Attempt, job: Job, waits: Mapping[int, float], by_cause: Mapping[Cause, float]
    ) -> None:
        ranks, hung = job.ranks, defaultdict[int, float](float)
        for cause, seconds in by_cause.items():
            for number in cause.culprits:
                hung[number] += seconds / len(cause.culprits)
        lost = {number: waits.get(number, 0.0) + hung.get(number, 0.0) for number in {*waits, *hung}}
        hosts = {
            number: ranks[number].placement.host if number in ranks else self._hosts.get(number, "")
            for number in lost
        }
        by_host, hung_by_host = defaultdict[str, float](float), defaultdict[str, float](float)
        for number, host in hosts.items():
            by_host[host] += lost[number]
            hung_by_host[host] += hung.get(number, 0.0)
        recovered = hung_by_host.copy()
        for own, at in self._lasting_hangs.items():
            if hang := self._timeline.hang_at(at, own):
                for number in own:
                    recovered[hosts.get(number, "")] -= hang.seconds / len(own) if hang.is_whole else math.inf
        attempt.lost_to_ranks.extend(
            RankLoss(rank=number, host=hosts[number], seconds=lost[number], hang_seconds=hung[number])
            for number in heapq.nlargest(MAX_LOSSES, lost, key=lost.__getitem__)
            if lost[number] >= LEAST_LOSS_SECONDS
        )
        attempt.lost_to_hosts.extend(
            HostLoss(
                host=host,
                seconds=by_host[host],
                hang_seconds=hung_by_host[host],
                recovered_seconds=max(recovered[host], 0.0),
            )
            for host in heapq.nlargest(MAX_LOSSES, by_host, key=by_host.__getitem__)
            if host and by_host[host] >= LEAST_LOSS_SECONDS
        )
