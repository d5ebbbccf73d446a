"""Cuts one rank's time into steps, each with its exposed communication and its sampled waits for input.

A step runs from the rank's last operation before one optimizer step to its last before the next. So it holds
the fetching of a batch together with the operations that this may have made late.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rankwatch.diagnosis.model.calls import MAIN, Signature
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, Track
from rankwatch.diagnosis.timing.collector import TimedBlock, Timing
from rankwatch.diagnosis.timing.step_shares import GPU, UNTIMED, Exposure, Share
from rankwatch.proto.ring import WAITED
from rankwatch.proto.sampling import is_sampled

MAX_OPEN_STEPS = 16_384
MAX_SAMPLED_TIMES = 4_096
MAX_KINDS = 1_024  # of operations, in one step
# The first steps compile, and rebuild DDP's buckets.
FIRST_STEP = 2

# The hooks look this often for an end that no Python code waits for.
_POLL_SECONDS = 0.005
_SHORTEST_POLLED_STEP = 4 * _POLL_SECONDS
# FSDP makes these calls synchronously, but on a stream of their own.
_PREFETCHED = "all_gather", "reduce_scatter"
# Of about this much sampled time. Taking a batch that is ready costs far less.
_STARVED_SHARE, _STARVED_SECONDS = 0.1, 1.5
_NO_DESCRIPTION = "", "undefined"
_NAME_CHARS = 12  # of a name that is a hash

# When it ended and began, its track, sequence number, step and signature, and its END's flags.
HostEnd = tuple[float, float, Track, int, int, Signature, int]
_Kind = tuple[Track, str, int, bool]  # with the op, the flow, and whether it may overlap with compute


@dataclass(slots=True)
class _Step:
    until: float
    exposed: dict[_Kind, float] = field(default_factory=dict)
    # By call site, of operations that only C++ waits for: the last start and the last end.
    tails: dict[tuple[_Kind, str], tuple[float, float]] = field(default_factory=dict)

    def expose(self, kind: _Kind, seconds: float) -> None:
        if kind in self.exposed or len(self.exposed) < MAX_KINDS:
            self.exposed[kind] = self.exposed.get(kind, 0.0) + seconds


class RankSteps:
    def __init__(self) -> None:
        self.largest_timed: dict[tuple[Track, str], int] = {}  # in bytes, by op
        self.unseen_waits = (
            ""  # a backend whose streams can wait for an asynchronous call before the job does
        )
        self._open: dict[int, _Step] = {}  # oldest first
        self._closed = 0, NEVER  # the last step that was, and its end
        self._sampled: deque[tuple[float, float, bool]] = deque(maxlen=MAX_SAMPLED_TIMES)
        self._waited_until = NEVER
        self._step_seconds = self._starved_share = 0.0  # lately

    def forget(self, channels: set[Channel]) -> None:
        self.largest_timed = {k: v for k, v in self.largest_timed.items() if k[0].channel not in channels}

    def lose_events(self) -> None:
        self._open.clear()
        self._closed = self._closed[0], NEVER

    def note_calls(self, last_calls: Mapping[int, float]) -> None:
        """By step. They come before the ends of those calls."""
        if len(self._open) > MAX_OPEN_STEPS:
            self.lose_events()
        for number, at in last_calls.items():
            if step := self._open.get(number):
                step.until = max(step.until, at)
            elif number > next(reversed(self._open), self._closed[0]):
                self._open[number] = _Step(at)

    def note_sampled(self, since: float, until: float, awaits_input: bool, awaits_workers: bool) -> None:
        since = max(since, self._sampled[-1][1]) if self._sampled else since
        if since < until:
            self._sampled.append((since, until, awaits_input))
            kept = math.exp((since - until) / max(_STARVED_SECONDS, 2 * self._step_seconds))
            self._starved_share = kept * self._starved_share + (1 - kept) * awaits_workers

    @property
    def is_starved(self) -> bool:
        """By its latest samples, its loader's workers do not keep up."""
        return self._starved_share >= _STARVED_SHARE

    def on_host(self, ends: Iterable[HostEnd], blocks: Iterable[TimedBlock]) -> None:
        if not self._open:
            return
        for block in blocks:
            self._take_block(block)
        for end in ends:
            self._take_end(*end)

    def on_device(self, track: Track, timing: Timing) -> None:
        signature = timing.signature
        if (step := self._open.get(timing.step)) and (timing.blocking or timing.span):
            if not (timing.span and track.channel.backend == self.unseen_waits):
                self._note_timed(track, signature)
            may_overlap = not timing.span and signature.op in _PREFETCHED
            step.expose((track, signature.op, signature.flow, may_overlap), timing.seconds * timing.weight)

    def close(self, before: float, per_second: float) -> Iterator[Share]:
        """The steps whose successors were over by then. Of more than `per_second`, a sample."""
        for (number, step), (_, following) in list(itertools.pairwise(self._open.items())):
            if following.until > before:
                return
            del self._open[number]
            (previous, since), self._closed = self._closed, (number, step.until)
            if number < FIRST_STEP or not NEVER < since < step.until:
                continue
            self._step_seconds += (step.until - since - self._step_seconds) / 8
            # Powers of two, so that a rank which chooses fewer steps chooses some of the same ones.
            period = 2 ** max(math.ceil(-math.log2(self._step_seconds * per_second)), 0)
            if is_sampled(number, period):
                yield self._share(number, number - previous, since, step)

    def _take_block(self, block: TimedBlock) -> None:
        """A run of synchronous calls of one kind is added up at once."""
        operations, track, stop = block.operations, block.track, 0
        if set(block.flags) != {WAITED}:
            for at, signature in enumerate(operations.signatures):
                times = operations.ended_at[at], operations.started_at[at]
                sequence, number = operations.first + at, operations.steps[at]
                self._take_end(*times, track, sequence, number, signature, block.flags[at])
            return
        for number, run in itertools.groupby(operations.steps):
            first, stop = stop, stop + len(list(run))
            if step := self._open.get(number):
                by_call = defaultdict[Signature, float](float)
                for signature, seconds in zip(
                    operations.signatures[first:stop], block.seconds[first:stop], strict=True
                ):
                    by_call[signature] += seconds
                for signature, seconds in by_call.items():
                    self._note_timed(track, signature)
                    step.expose((track, signature.op, signature.flow, False), seconds)
                step.until = max(step.until, operations.ended_at[stop - 1])

    def _take_end(
        self,
        ended_at: float,
        began_at: float,
        track: Track,
        sequence: int,
        number: int,
        signature: Signature,
        flags: int,
    ) -> None:
        if (step := self._open.get(number)) is None or signature.checkpoint_phase:
            return
        self._note_timed(track, signature)
        kind = track, signature.op, signature.flow, False
        operation = None if flags & WAITED else track.recent.get(sequence)
        if flags & WAITED:
            step.expose(kind, ended_at - began_at)
        elif operation and operation.waited_at is not None:
            step.expose(kind, max(ended_at - max(operation.waited_at, self._waited_until), 0.0))
            self._waited_until = max(self._waited_until, ended_at)
        elif operation and operation.posted:  # it was over before the job asked
            return
        elif len(step.tails) < MAX_KINDS:
            # DDP's backward pass goes on until it has issued its last bucket, and then waits for them all.
            ended_at -= _POLL_SECONDS / 2
            began, ended = step.tails.get((kind, signature.call_site), (NEVER, NEVER))
            step.tails[kind, signature.call_site] = max(began, began_at), max(ended, ended_at)
        step.until = max(step.until, ended_at)

    def _note_timed(self, track: Track, signature: Signature) -> None:
        if signature.bytes >= self.largest_timed.get((track, signature.op), 0):
            self.largest_timed[track, signature.op] = signature.bytes

    def _share(self, number: int, steps: int, since: float, step: _Step) -> Share:
        seconds, caveats = step.until - since, set()
        if step.tails and max(self._step_seconds, seconds) < _SHORTEST_POLLED_STEP:
            caveats.add(UNTIMED)
        else:
            for (kind, _), (began_at, ended_at) in step.tails.items():
                step.expose(kind, max(ended_at - began_at, 0.0))
        # Side threads hold up training only where it is they that train.
        trains = min((flow for _, _, flow, _ in step.exposed), default=MAIN)
        exposed = defaultdict[Exposure, float](float)
        for (track, op, flow, may_overlap), each in step.exposed.items():
            if flow == trains and (group := track.channel.group) and not track.channel.is_setup:
                name = group.name[:_NAME_CHARS] if group.description in _NO_DESCRIPTION else group.description
                exposed[Exposure(name, op, may_overlap)] += each
                caveats |= {GPU} if track.channel.is_nccl else set()
        sampled, awaited = self._sampled_within(since, step.until)
        return Share(
            number, steps, step.until, seconds, dict(exposed), sampled / seconds, awaited, frozenset(caveats)
        )

    def _sampled_within(self, since: float, until: float) -> tuple[float, float]:
        """The seconds in all, and those in a loader."""
        while self._sampled and self._sampled[0][1] <= since:
            self._sampled.popleft()
        sampled = awaited = 0.0
        for begin, end, awaits_input in itertools.takewhile(lambda each: each[0] < until, self._sampled):
            seconds = min(end, until) - max(begin, since)
            sampled, awaited = sampled + seconds, awaited + seconds * awaits_input
        return sampled, awaited
