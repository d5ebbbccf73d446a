"""Accounts for what the time of an attempt's steps goes to."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Any

from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.step_shares import read_shares
from rankwatch.diagnosis.model.activity import Phase
from rankwatch.diagnosis.model.snapshot import NEVER, Job
from rankwatch.diagnosis.timing import step_shares as shares
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.diagnosis.timing.step_shares import LeastWaiting, Share
from rankwatch.diagnosis.timing.timeline import NOT_STEPPING, OTHER_LABELS, Timeline
from rankwatch.history.step_splits import conclude
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.peer_pb2 import Progress
from rankwatch.proto.v1.step_split_pb2 import RecentStepSplit, StepSplit

MAX_EXPOSURES = 256
FEWEST_STEPS = 3
RECENT_SECONDS = 600.0

# Some 50 samples.
_LEAST_SAMPLED_SECONDS = 1.0
# Until then, a step may turn out to have had a pause in it.
_SETTLING_SECONDS = 5.0
_GATHERING_SECONDS = 30.0
_LEFT_OUT = *NOT_STEPPING, Phase.START_UP
# Of a step. The ends of a pause are known only roughly, and touch its neighbours.
_PAUSED_SHARE = 0.05


class _Totals:
    def __init__(self) -> None:
        self.steps = self.seconds = 0.0
        self.sampled_steps = self.sampled_seconds = self.input_seconds = 0.0
        self.exposed: defaultdict[tuple[str, str, bool], float] = defaultdict(float)
        self.caveats: defaultdict[str, float] = defaultdict(float)  # the seconds of the steps with each

    def add(self, share: Share, world_size: int) -> None:
        self.steps += share.steps
        self.seconds += share.seconds
        self.sampled_steps += share.sampled * share.steps
        self.sampled_seconds += share.sampled * share.seconds
        self.input_seconds += share.input_seconds
        for (group, op, may_overlap), seconds in share.exposed.items():
            has_room = (group, op, may_overlap) in self.exposed or len(self.exposed) < MAX_EXPOSURES
            self.exposed[(group, op, may_overlap) if has_room else (OTHER_LABELS, "", may_overlap)] += seconds
        for caveat in (*share.caveats, *[shares.UNWATCHED_RANKS] * (share.ranks < world_size)):
            self.caveats[caveat] += share.seconds

    def fade(self, factor: float) -> None:
        for name, value in vars(self).items():
            if isinstance(value, dict):
                value.update({key: each * factor for key, each in value.items()})
            else:
                setattr(self, name, value * factor)


class StepSplitAccount:
    def __init__(self) -> None:
        self._whole, self._recent = _Totals(), _Totals()
        self._has_loader = False
        self._problem = ""
        self._counted_step = 0
        self._unsettled = LeastWaiting()

    def __getstate__(self) -> dict[str, Any]:
        """Relays send the latest steps again to the next sidecar."""
        return {name: value for name, value in vars(self).items() if name != "_unsettled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unsettled=LeastWaiting())

    def take(self, told: Progress, host: object, offset: float) -> None:
        """`offset` turns the host's clock into ours."""
        self._has_loader |= told.step_shares.has_loader
        self._problem = short(told.step_shares.problem) or self._problem
        for share in read_shares(told.step_shares, offset):
            if share.step > self._counted_step:
                self._unsettled.add(host, share)

    def fill(self, attempt: Attempt, job: Job, attribution: WaitAttribution) -> None:
        """The rest of the attempt is filled in already."""
        if attempt.serving:
            return
        if waiting := self._unsettled.shares():
            attribution.starved = max(waiting, key=lambda each: (each.ranks, each.step)).starved
        unsettled = self._settle(job, attribution.timeline)
        whole, recent = (self._split(each, unsettled, job) for each in (self._whole, self._recent))
        attempt.step_split.CopyFrom(whole)
        if recent.steps and attempt.state == "running":
            known = RecentStepSplit.DESCRIPTOR.fields_by_name
            figures = {field.name: value for field, value in recent.ListFields() if field.name in known}
            attempt.step_split.recent.CopyFrom(RecentStepSplit(**figures))

    def _split(self, settled: _Totals, unsettled: list[Share], job: Job) -> StepSplit:
        totals, split = copy.deepcopy(settled), StepSplit(caveats=[shares.NO_OPTIMIZER] * (not job.steps))
        for share in unsettled:
            totals.add(share, job.world_size)
        self._write(split, totals)
        conclude(split)
        return split

    def _settle(self, job: Job, timeline: Timeline) -> list[Share]:
        """Counts the steps of which nothing more will be heard. Gives those that count for the time being."""
        waiting = self._unsettled.shares()
        newest = max((each.until for each in waiting), default=NEVER)
        # Hosts that look at fewer steps than the others leave some with too few ranks to choose from.
        most = max((each.ranks for each in waiting), default=0)
        counting = {each.step for each in _outside_pauses(waiting, timeline) if each.ranks == most}
        unsettled = []
        for share in waiting:
            patience = _SETTLING_SECONDS if share.ranks >= job.world_size else _GATHERING_SECONDS
            if newest - share.until < patience:
                unsettled += [share] * (share.step in counting)
                continue
            self._unsettled.remove(share)
            if share.step in counting:
                self._recent.fade(math.exp(-min(share.seconds, RECENT_SECONDS / 10) / RECENT_SECONDS))
                self._whole.add(share, job.world_size)
                self._recent.add(share, job.world_size)
                self._counted_step = max(self._counted_step, share.step)
        return unsettled

    def _write(self, split: StepSplit, totals: _Totals) -> None:
        if totals.steps < FEWEST_STEPS:
            return
        split.steps, split.seconds = min(round(totals.steps), 2**63), totals.seconds / totals.steps
        split.caveats.extend(name for name, each in totals.caveats.items() if 2 * each >= totals.seconds)
        for (group, op, may_overlap), seconds in totals.exposed.items():
            split.communication.add(
                group=group, op=op, may_overlap=may_overlap, seconds=seconds / totals.steps
            )
        if totals.sampled_seconds < _LEAST_SAMPLED_SECONDS:
            split.caveats.append(shares.NOT_SAMPLED)
            split.sampling_problem = self._problem
        elif self._has_loader:
            split.input_seconds = totals.input_seconds / totals.sampled_steps
        else:
            split.caveats.append(shares.NO_LOADER)


def _outside_pauses(steps: list[Share], timeline: Timeline) -> list[Share]:
    since = min((each.until - each.seconds for each in steps), default=math.inf)
    if not timeline.covered(since, math.inf, _LEFT_OUT):
        return steps
    return [
        each
        for each in steps
        if timeline.covered(each.until - each.seconds, each.until, _LEFT_OUT) <= _PAUSED_SHARE * each.seconds
    ]
