"""Judges together the jobs of one sidecar that a group joins, while something is wrong in that group."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from networkx.utils import UnionFind

from rankwatch.diagnosis.checks import Diagnosis, Finding, diagnose_all
from rankwatch.diagnosis.checks.clusters import SHORT_WAIT
from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.foreign_ranks import ForeignRank
from rankwatch.diagnosis.model.joint_view import ChannelKey, identity, joint_tracks, joint_view, shared_key
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import Job, Track


class Party(NamedTuple):
    run: str
    name: str
    job: Job
    is_judged_here: bool
    owner: object  # an incident shows all its parties' stacks, so only one owner's jobs are joined


class JointGroups:
    def __init__(self) -> None:
        self._agreed: dict[object, dict[ChannelKey, int]] = {}  # by owner
        self._troubled: dict[str, list[Party]] = {}  # by run: all that are joined with it, and itself

    def update(self, parties: Sequence[Party], now: float) -> None:
        agreed, self._agreed, self._troubled = self._agreed, {}, {}
        for owner in {party.owner for party in parties}:
            own = [party for party in parties if party.owner == owner]
            self._agreed[owner] = self._update(own, agreed.get(owner, {}), now)

    def _update(
        self, parties: Sequence[Party], agreed: dict[ChannelKey, int], now: float
    ) -> dict[ChannelKey, int]:
        joined: UnionFind[object] = UnionFind(party.run for party in parties)
        troubled = set()
        shared: dict[ChannelKey, list[tuple[str, Track]]] = defaultdict(list)
        for party in parties:
            for joint, track in joint_tracks(party.job):
                joined.union(party.run, (identity(joint, track),))
                shared[shared_key(joint, track)].append((party.run, track))
                if _is_held_up(track, now - SHORT_WAIT * party.job.stall_after):
                    troubled.add(party.run)
        agreed = {key: agreed.get(key, 0) for key in shared}
        for key, members in shared.items():
            if not _compare(agreed, key, [track for _, track in members]):
                troubled.add(members[0][0])
        sets = {joined[run]: list[Party]() for run in troubled}
        for party in parties:
            sets.get(joined[party.run], []).append(party)
        self._troubled |= {party.run: each for each in sets.values() for party in each}
        return agreed

    def diagnose(self, run: str, job: Job, now: float) -> Diagnosis:
        """Less the faults that another of the joined jobs reports."""
        parties = self._troubled.get(run)
        if not parties or is_gathering(job, now):
            return diagnose_all(job, now)
        others = {party.name: party.job for party in parties if party.run != run}
        diagnosis = diagnose_all(joint_view(job, others, self._agreed[parties[0].owner]), now)
        own = (finding for finding in diagnosis.findings if _is_reported_by(run, finding, parties))
        return dataclasses.replace(diagnosis, findings=tuple(own))

    def is_troubled(self, run: str) -> bool:
        return run in self._troubled


def _compare(agreed: dict[ChannelKey, int], key: ChannelKey, tracks: list[Track]) -> bool:
    """False while members disagree. Messages are compared only in the view, once one of them is held up."""
    last = min(map(agreement.settled, tracks))
    for sequence in range(max(agreed[key], last - agreement.MAX_COMPARED) + 1, last + 1):
        known = filter(None, (track.signature(sequence) for track in tracks))
        if key[-2] == -1 and len({signature.agreement for signature in known}) > 1:
            agreed[key] = sequence - 1
            return False
    agreed[key] = min(last, *(track.settled_until for track in tracks))
    return True


def _is_held_up(track: Track, since: float) -> bool:
    failed = track.rank.failed
    return bool(failed and failed.track is track) or any(
        op.started_at <= since for op in track.pending.values()
    )


def _is_reported_by(run: str, finding: Finding, parties: Sequence[Party]) -> bool:
    """By the job of the ranks that it names, or else of those that wait. Of several, by the oldest."""
    waiters = (number for side in finding.sides if side.operation for number in side.ranks)
    for numbers in (finding.named, waiters, finding.involved):
        if reporter := _first_party(run, numbers, parties):
            return reporter.run == run
    return any(not isinstance(number, ForeignRank) for number in finding.involved)


def _first_party(run: str, numbers: Iterable[int], parties: Sequence[Party]) -> Party | None:
    names = {number.job if isinstance(number, ForeignRank) else None for number in numbers}
    judged = (party for party in parties if party.is_judged_here or party.run == run)
    return next((party for party in judged if (None if party.run == run else party.name) in names), None)
