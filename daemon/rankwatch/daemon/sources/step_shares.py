"""What a host's ranks show of their steps, and how that gets to the job's account."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress

from rankwatch.daemon.sources.decoding import short
from rankwatch.daemon.sources.totals import RankTotals
from rankwatch.diagnosis.model.snapshot import NEVER, ChannelKind, Rank, Track
from rankwatch.diagnosis.timing.rank_steps import FIRST_STEP, MAX_SAMPLED_TIMES, RankSteps
from rankwatch.diagnosis.timing.step_shares import GPU, MAX_STARVED, UNTIMED, Exposure, LeastWaiting, Share
from rankwatch.proto.ring import REPLAY_START, START
from rankwatch.proto.v1.ingest_pb2 import Batch
from rankwatch.proto.v1.step_split_pb2 import StepShares

MAX_STEP_SHARES = 128  # in one Progress
MAX_EXPOSURES = 16  # of one step

# A step is closed once the samples of its time have come.
_SAMPLES_SECONDS = 2.5
_GATHERING_SECONDS = 30.0
# The steps that are looked at. Those of a large job cost its lead more.
_RANK_STEPS_PER_SECOND, _MOST_PER_SECOND, _FEWEST_PER_SECOND = 512, 32.0, 0.25
_LOOK_SECONDS = 2.0
# Of a rank's bytes. DDP's broadcast of a few buffers is no reason for doubt.
_UNTIMED_SHARE = 0.01
# There, the stream waits as soon as DDP takes a bucket's future, which the hooks do not see.
_NCCL2_WAITS_EARLY = "2.14.", "2.15."
_LONGEST_SECONDS = 1e6
_IS_CALL = bytes(kind in (START, REPLAY_START) for kind in range(256))


class StepSource:
    """Of one rank."""

    def __init__(
        self,
        rank: Rank,
        totals: RankTotals,
        steps: RankSteps,
        time_of: Callable[[int], float],
        torch_version: str = "",
    ) -> None:
        if torch_version.startswith(_NCCL2_WAITS_EARLY):
            steps.unseen_waits = "nccl2"
        self.rank = rank
        self.has_loader = False
        self.problem = ""
        self._totals = totals
        self._steps = steps
        self._time_of = time_of
        self._at_first: dict[tuple[Track, str], tuple[int, int]] | None = None  # operations and bytes
        self._caveats = frozenset[str]()
        self._looked_at = NEVER

    def take(self, batch: Batch) -> None:
        """Before the batch's events."""
        if batch.dropped_events:
            self._steps.lose_events()
        if batch.optimizer_steps and (events := batch.events).kinds:
            if self._at_first is None and self.rank.steps >= FIRST_STEP:
                self._at_first = self._traffic()
            calls = [_IS_CALL[kind & 255] for kind in events.kinds[:]]
            places = dict(compress(zip(events.details[:], range(len(calls)), strict=False), calls))
            self._steps.note_calls({step: self._time_of(events.times_ns[at]) for step, at in places.items()})
        if batch.HasField("step_samples"):
            told = batch.step_samples
            self.has_loader, self.problem = self.has_loader or told.has_loader, short(told.problem)
            for each in told.times[:MAX_SAMPLED_TIMES]:
                since, until = self._time_of(each.since_ns), self._time_of(each.until_ns)
                self._steps.note_sampled(since, until, each.awaits_input, each.awaits_workers)

    def shares(self, per_second: float, now: float) -> Iterator[Share]:
        for share in self._steps.close(self.rank.heard_until - _SAMPLES_SECONDS, per_second):
            if now - self._looked_at >= _LOOK_SECONDS:
                self._looked_at, self._caveats = now, frozenset(self._find_caveats())
            starved = (self.rank.number,) * self._steps.is_starved
            yield replace(share, caveats=share.caveats | self._caveats, starved=starved)

    def _traffic(self) -> dict[tuple[Track, str], tuple[int, int]]:
        return {
            (track, op): (totals.started, totals.bytes)
            for track, by_op in self._totals.operations.items()
            if not track.channel.is_setup
            for op, totals in by_op.items()
        }

    def _find_caveats(self) -> Iterator[str]:
        total = untimed = 0
        for (track, op), (started, size) in self._traffic().items():
            started_before, size_before = (self._at_first or {}).get((track, op), (0, 0))
            started, size = started - started_before, size - size_before
            if started > 0 and track.channel.is_nccl:
                yield GPU
            if started <= 0 or len(track.channel.members) < 2:
                continue
            total += size
            # A loss that is timed says nothing of the gradients in the same group.
            if self._steps.largest_timed.get((track, op), -1) < _UNTIMED_SHARE * size / started:
                untimed += size
                # A pipeline waits long for small messages.
                if track.channel.kind is ChannelKind.PAIR and 2 * started >= self.rank.steps:
                    yield UNTIMED
        if untimed > _UNTIMED_SHARE * total:
            yield UNTIMED


class HostSteps:
    def __init__(self) -> None:
        self._least_waiting = LeastWaiting()

    def tell(self, told: StepShares, sources: list[StepSource], world_size: int, now: float) -> None:
        """Adds the steps that all the host's ranks have closed since the last time."""
        per_second = min(max(_RANK_STEPS_PER_SECOND / world_size, _FEWEST_PER_SECOND), _MOST_PER_SECOND)
        stepping = [each for each in sources if each.rank.steps and each.rank.watched]
        for source in stepping:
            for share in source.shares(per_second, now):
                self._least_waiting.add(source.rank.number, share)
        for share in self._least_waiting.shares():
            if share.ranks >= len(stepping):
                _write(told, share)
            if share.ranks >= len(stepping) or now - share.until > _GATHERING_SECONDS + 2 * share.seconds:
                self._least_waiting.remove(share)
        if told.steps:
            told.has_loader = any(each.has_loader for each in stepping)
            told.problem = max((each.problem for each in stepping), default="")
            del told.steps[:-MAX_STEP_SHARES]


def _write(told: StepShares, share: Share) -> None:
    step = told.steps.add(
        step=share.step,
        steps=min(share.steps, 2**31),
        until=share.until,
        seconds=share.seconds,
        ranks=share.ranks,
        sampled=share.sampled,
        input_seconds=share.input_seconds,
        caveats=sorted(share.caveats),
        starved_ranks=share.starved,
    )
    for each in heapq.nlargest(MAX_EXPOSURES, share.exposed, key=share.exposed.__getitem__):
        step.communication.add(seconds=share.exposed[each], **each._asdict())


def read_shares(told: StepShares, offset: float) -> Iterator[Share]:
    """Those that make sense."""
    for step in told.steps[-MAX_STEP_SHARES:]:
        exposed = {
            Exposure(short(each.group), short(each.op), each.may_overlap): each.seconds
            for each in step.communication[:MAX_EXPOSURES]
        }
        figures = step.seconds, step.sampled, step.input_seconds, *exposed.values()
        is_sound = all(0 <= each < _LONGEST_SECONDS for each in figures) and math.isfinite(step.until)
        if is_sound and step.seconds and step.steps and step.ranks:
            caveats = frozenset({GPU, UNTIMED}.intersection(step.caveats))
            sampled = min(step.sampled, 1.0), step.input_seconds
            yield Share(
                step.step,
                step.steps,
                step.until + offset,
                step.seconds,
                exposed,
                *sampled,
                caveats,
                step.ranks,
                tuple(step.starved_ranks[:MAX_STARVED]),
            )
