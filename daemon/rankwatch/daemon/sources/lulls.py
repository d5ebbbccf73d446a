"""Follows the times in which one rank makes no calls, and what it does in them."""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from rankwatch.common.limits import MAX_FRAMES_PER_THREAD
from rankwatch.daemon.sources.decoding import frame_of, path_of
from rankwatch.daemon.sources.requests import RankRequests
from rankwatch.diagnosis.model import errands
from rankwatch.diagnosis.model.activity import MAX_PLACES, SHORTEST_PAUSE_SECONDS, Lull, Phase, Spell
from rankwatch.diagnosis.model.errands import MAX_ERRAND_RANKS, Errand, Stack, Work
from rankwatch.diagnosis.model.snapshot import NEVER, Rank
from rankwatch.proto.v1 import attempt_pb2 as attempt
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1 import peer_pb2 as peer

MAX_CALLING_LINES = 4_096
MAX_SAMPLES = 256  # of one lull. Past that, every other one is dropped
MAX_SAMPLES_PER_BATCH = 8
MAX_ERRAND_TIMES = 16  # of each sort, in one message

# A lull is a pause once it is this many of the rank's steps long.
_STEPS_OF_A_PAUSE = 2
_RECENT_STEPS = 5
# A relay tells of work this often, at the least.
_WORK_SEEN_SECONDS = 2.5
_REST_OF_A_STEP_SECONDS = 60.0
_SAMPLES_IN_A_REQUEST = 2


@dataclass(slots=True)
class _Sample:
    at: float
    stack: Stack
    errand: Errand
    place: str
    work: Work  # if it works at all
    is_waiting: bool
    worked_at: float = NEVER  # as of the next sample


class ErrandTime(NamedTuple):
    errand: Errand
    since: float
    until: float
    work: Work | None
    is_part_of_a_step: bool
    is_waiting: bool
    is_before_training: bool


class RankLulls:
    def __init__(self, rank: Rank, time_of: Callable[[int], float]) -> None:
        self.rank = rank
        self.requests = RankRequests(time_of)
        self._time_of = time_of
        self._calling_lines: set[str] = set()
        self._samples: list[_Sample] = []
        self._ended: deque[ErrandTime] = deque(maxlen=MAX_ERRAND_TIMES)
        self._previous: ErrandTime | None = None
        self._has_waited = self._moves_data = False
        self._samples_in_a_request = 0
        self._stepped: tuple[int, float] = 0, NEVER
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._spell: Spell | None = None

    def take(self, batch: ingest.Batch) -> None:
        """Before the batch's events, which a pause excuses."""
        activity, told = self.rank.activity, batch.lull
        for path in map(path_of, batch.paths):
            if len(self._calling_lines) < MAX_CALLING_LINES:
                self._calling_lines.update(path.own, path.installed)
        if batch.HasField("usage"):
            activity.serves, self._moves_data = batch.serves, batch.usage.moves_data
        if self._spell and batch.optimizer_steps > self._stepped[0]:
            self._spell.ended_at, self._spell = self._time_of(batch.complete_until_ns), None
        if told.since_ns:
            self._take_lull(told)
        if activity.lull:
            self._review(activity.lull)
        if batch.complete_until_ns and self._is_in_a_checkpoint(
            self._samples[-1].stack if self._samples else ()
        ):
            activity.checkpointed_at = self._time_of(batch.complete_until_ns)
        self._count_steps(batch)

    def take_ended(self) -> list[ErrandTime]:
        ended = list(self._ended)
        self._ended.clear()
        return ended

    def under_way(self, now: float) -> list[ErrandTime]:
        lull, rank = self.rank.activity.lull, self.rank
        if lull is None or self._has_waited or rank.stopped:
            return []
        until = min(now, rank.heard_until, rank.departure.left_at if rank.departure else now)
        *earlier, last = self._errand_times(lull, until)
        if last.work not in (Work.REQUESTS, Work.CHECKPOINT):
            works = (rank.activity.worked_at or NEVER) > max(until - _WORK_SEEN_SECONDS, lull.since)
            last = last._replace(work=self._work_at(self._samples[-1:]) if works else None)
        return [*earlier, last][-MAX_ERRAND_TIMES:]

    def _take_lull(self, told: ingest.Lull) -> None:
        activity = self.rank.activity
        if activity.lull is None:
            awaits = math.inf if activity.serves else NEVER
            activity.lull = Lull(self._time_of(told.since_ns), awaited_requests_until=awaits)
            self._has_waited, self._samples_in_a_request = False, 0
        for sample in told.samples[:MAX_SAMPLES_PER_BATCH]:
            self._take_sample(activity.lull, sample)
        if told.until_ns:
            lull, activity.lull = activity.lull, None
            self._end(lull, self._time_of(told.until_ns))
            self._samples = []

    def _take_sample(self, lull: Lull, told: ingest.StackSample) -> None:
        at, stack = self._time_of(told.time_ns), tuple(map(frame_of, told.frames[:MAX_FRAMES_PER_THREAD]))
        lull.is_at_a_file_lock = errands.is_at_a_file_lock(stack)
        errand = errands.errand_of(stack, self._calling_lines)
        work = Work.MOVING_DATA if self._moves_data else Work.COMPUTING
        if self._is_in_a_checkpoint(stack):
            work = Work.CHECKPOINT
        elif errands.is_compiling(stack):
            work = Work.COMPILING
        if self.rank.activity.serves:
            if told.awaits_gpu or errands.is_in_a_request(stack, self.requests.lines):
                self._samples_in_a_request += 1
            else:
                self._samples_in_a_request, lull.awaited_requests_until = 0, math.inf
                errand, work = errands.AWAITING_REQUESTS, Work.REQUESTS
            if self._samples_in_a_request == _SAMPLES_IN_A_REQUEST:
                lull.awaited_requests_until = self._samples[-1].at if self._samples[1:] else lull.since
        self._samples.append(
            _Sample(at, stack, errand, errands.place_of(stack), work, errands.is_waiting(stack))
        )
        if len(self._samples) > MAX_SAMPLES:
            del self._samples[1::2]

    def _is_in_a_checkpoint(self, stack: Stack) -> bool:
        """In a phase that takes as long as its storage does. Planning takes only what the CPU shows."""
        if followed := self.rank.checkpoints:
            return any(not each.phase.endswith("_plan") for each in followed.values())
        return errands.is_in_a_checkpoint(stack)

    def _review(self, lull: Lull) -> None:
        rank, worked_at = self.rank, self.rank.activity.worked_at or NEVER
        self._has_waited = self._has_waited or rank.is_waiting
        if self._samples:
            self._samples[-1].worked_at = worked_at
        # It may have worked on for a moment after the last sign.
        rests_since = worked_at + _WORK_SEEN_SECONDS / 2 if worked_at > lull.since else NEVER
        lull.rest_places = _places(each for each in self._samples if each.at > rests_since)
        lull.work_places = _places(each for each in self._samples if each.at <= rests_since)

    def _end(self, lull: Lull, until: float) -> None:
        if self._has_waited or until - lull.since < SHORTEST_PAUSE_SECONDS:
            return
        # The call that has ended it shows which lines lead on to communication.
        for sample in (each for each in self._samples if each.work is not Work.REQUESTS):
            sample.errand = errands.errand_of(sample.stack, self._calling_lines)
        times = self._errand_times(lull, until)
        self._ended += times
        self._previous = times[-1]
        if any(each.work and not each.is_part_of_a_step for each in times):
            # Peers that do not block have queued the whole step's operations meanwhile.
            self._spell = Spell(Phase.PAUSE, lull.since, limit_at=until + _REST_OF_A_STEP_SECONDS)
            self.rank.activity.begin(self._spell)
            if not self._step_seconds:
                self._spell.ended_at, self._spell = until, None

    def _errand_times(self, lull: Lull, until: float) -> list[ErrandTime]:
        runs, times, since = list(_runs(self._samples)), list[ErrandTime](), lull.since
        for run, following in itertools.zip_longest(runs or [[]], runs[1:]):
            ends = (run[-1].at + following[0].at) / 2 if following else until
            errand = next(iter(Counter(each.errand for each in run).most_common(1)), (errands.UNSEEN,))[0]
            work = self._work_at(run)
            worked_at = run[-1].worked_at if following else self.rank.activity.worked_at or NEVER
            works = (
                work in (Work.REQUESTS, Work.CHECKPOINT) or worked_at >= (since + ends) / 2 - 1 > since - 1
            )
            usual = work is not Work.REQUESTS and self._is_part_of_a_step(errand, lull.since, until)
            is_early = not self._stepped[0] and work is not Work.REQUESTS
            waits = any(each.is_waiting for each in run[-1:])
            times.append(ErrandTime(errand, since, ends, work if works else None, usual, waits, is_early))
            since = ends
        return times

    def _work_at(self, run: Sequence[_Sample]) -> Work:
        if run:
            return Counter(each.work for each in run).most_common(1)[0][0]
        return Work.REQUESTS if self.rank.activity.serves else Work.COMPUTING

    def _is_part_of_a_step(self, errand: Errand, since: float, until: float) -> bool:
        if self._stepped[0]:
            return until - since < _STEPS_OF_A_PAUSE * median(self._step_seconds or [math.inf])
        # With no optimizer, what comes again and again is what the job is for.
        previous = self._previous
        return previous is not None and previous.errand == errand and since - previous.until < until - since

    def _count_steps(self, batch: ingest.Batch) -> None:
        steps, at = self._stepped
        if batch.optimizer_steps > steps and batch.complete_until_ns:
            self._stepped = batch.optimizer_steps, self._time_of(batch.complete_until_ns)
            if steps:
                self._step_seconds.append((self._stepped[1] - at) / (batch.optimizer_steps - steps))


def host_lulls(ranks: Sequence[RankLulls], stepped_at: float, now: float) -> peer.Lulls:
    """Takes what is new from the ranks."""
    moved_at = max(stepped_at, *(each.rank.active_at[each.rank.training_flow] for each in ranks))
    return peer.Lulls(
        moved_at=moved_at if math.isfinite(moved_at) else None,
        ended=_encode((each.rank.number, time) for each in ranks for time in each.take_ended()),
        under_way=_encode((each.rank.number, time) for each in ranks for time in each.under_way(now)),
        serving=any(each.rank.activity.serves for each in ranks),
    )


def _encode(times: Iterable[tuple[int, ErrandTime]]) -> list[peer.ErrandTime]:
    """Ranks that were on one errand at once share a message."""
    messages: list[peer.ErrandTime] = []
    for number, time in sorted(times, key=lambda each: (each[1].is_waiting, each[0])):
        work = time.work.value if time.work else ""
        alike = (
            each
            for each in messages
            if (each.errand.name, each.errand.line, each.work) == (*time.errand, work)
            and each.since < time.until
            and time.since < each.until
        )
        if message := next(alike, None):
            message.since, message.until = min(message.since, time.since), max(message.until, time.until)
        elif len(messages) < MAX_ERRAND_TIMES:
            fields: dict[str, Any] = time._asdict() | {
                "errand": attempt.Errand(**time.errand._asdict()),
                "work": work,
            }
            messages.append(message := peer.ErrandTime(**fields))
        else:
            continue
        message.errand.rank_count += 1
        message.errand.ranks.extend([number] * (message.errand.rank_count <= MAX_ERRAND_RANKS))
    return messages


def _runs(samples: Sequence[_Sample]) -> Iterator[Sequence[_Sample]]:
    """Errands that take turns are one loop."""
    # A stack can be too deep for its outer frames to be read.
    samples = [each for each in samples if each.errand != errands.UNSEEN] or samples
    last = {each.errand: at for at, each in enumerate(samples)}
    first = until = 0
    for at, each in enumerate(samples):
        if (until := max(until, last[each.errand])) == at:
            yield samples[first : at + 1]
            first = at + 1


def _places(samples: Iterable[_Sample]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.place for each in samples))[-MAX_PLACES:]
