"""Charges each wait to the rank where the delay began.

All members end an operation together, so the one with the shortest duration came last, and the others waited
for the difference. As far as that rank had itself spent longer in other groups, the charge passes on to
whoever it waited for there.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from rankwatch.diagnosis.model.activity import Phase
from rankwatch.diagnosis.model.calls import BACKGROUND
from rankwatch.diagnosis.model.pace import ChannelName, Lateness
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Group
from rankwatch.diagnosis.timing.bandwidth import Bandwidth
from rankwatch.diagnosis.timing.collector import OperationTimings, Timing, TimingCollector
from rankwatch.diagnosis.timing.pauses import Pauses
from rankwatch.diagnosis.timing.timeline import Cause, Timeline

WINDOW_SECONDS = 15.0
# Slow steps lengthen the window, up to this.
MAX_WINDOW_SECONDS = 600.0
MIN_STEPS = 8
MAX_TOTALS = 80_000  # slices times ranks
MAX_SITES = 4_096  # in each slice
# How long the durations that a restart or a suspension has held up take to come in.
HOLD_SECONDS = 3.0

_SLICE_SECONDS = 1.0
# Being later by less than this is jitter.
_SIGNIFICANT_SECONDS = 0.001
# While main threads have communicated within this time, it is they that train.
_MAIN_THREAD_SECONDS = 60.0
# A second in which a straggler costs less than this is not the end of its episode.
_STILL_LATE_SHARE = 0.05
# A relay reports an operation within this time of its end.
_REPORTED_SECONDS = 1.0
_CARRIED = "timeline", "pauses", "transfers", "waited", "_caused", "_cost", "_main_thread_at", "starved"

Seconds = defaultdict[int, float]


def _seconds() -> Seconds:
    return defaultdict(float)


@dataclass
class _Slice:
    began_at: float
    waited: Seconds = field(default_factory=_seconds)
    caused: Seconds = field(default_factory=_seconds)
    longest: Seconds = field(default_factory=_seconds)  # caused in one operation
    # By site, or under None by optimizer step: how many there were, and in how many each rank was the cause.
    rounds: Counter[object] = field(default_factory=Counter)
    samples: Counter[object] = field(default_factory=Counter)
    causes: Counter[tuple[object, int]] = field(default_factory=Counter)
    may_inherit: set[int] = field(default_factory=set)  # ranks that came last, perhaps after an untimed wait


@dataclass
class Episode:
    """What a straggler has cost, from the first slice in which it was late to the last."""

    rank: int
    lost: float = 0.0
    seconds: float = 0.0
    _since: float | None = None
    _counted_until: float = NEVER
    _caused: float = 0.0

    def count(self, since: float, until: float, caused: float) -> None:
        if until <= self._counted_until:
            return
        self._counted_until, is_late = until, caused >= _STILL_LATE_SHARE * (until - since)
        if is_late and self._since is None:
            self._since = min(since, until - caused)
        if self._since is not None:
            self._caused += caused
            if is_late:
                self.lost, self.seconds = self._caused, until - self._since


class WaitAttribution:
    def __init__(self, hang_seconds: float = math.inf) -> None:
        self.timeline = Timeline()
        self.pauses = Pauses()
        self.is_serving = False
        self.starved: tuple[int, ...] = ()  # some ranks whose loaders' workers do not keep up
        self.transfers: defaultdict[tuple[ChannelName, str], float] = defaultdict(float)
        self._counted_from = self._charged_until = self._held_until = NEVER
        self._names: dict[Channel, ChannelName] = {}
        self._window_since = NEVER
        self._hang_seconds = hang_seconds
        self._main_thread_at = NEVER
        self._cost = _seconds()  # the part of `_caused` that held up training
        self.collector = TimingCollector()
        self.bandwidth = Bandwidth()
        self.waited = _seconds()
        self._caused = _seconds()  # summed over those who waited
        self._slices: deque[_Slice] = deque()
        self._origins: dict[int, tuple[int, float]] = {}  # for whom a rank has lately waited, and how long
        self._leads: dict[tuple[Channel, int], tuple[int, float]] = {}
        self._sampled_steps: dict[
            Channel, tuple[int, int]
        ] = {}  # the last, and how many since the one before
        self._step, self._step_charges = 0, _seconds()

    def carried(self) -> dict[str, Any]:
        window = deque(each for each in self._slices if each.began_at >= self._window_since)
        kept = {name: getattr(self, name) for name in _CARRIED}
        return kept | {"_slices": window, "_counted_from": max(self._charged_until, self._counted_from)}

    def resume(self, carried: dict[str, Any], saved_at: float) -> None:
        vars(self).update(carried)
        self.collector.skips_until = saved_at - _REPORTED_SECONDS

    def count_from(self, at: float) -> None:
        """What came before is accounted for elsewhere."""
        self._counted_from = at
        self._cost.clear()
        self.timeline.count_from(at)

    def hold(self, until: float) -> None:
        """Some durations are held up. Until then one slice takes all that come, and nothing is judged."""
        self._held_until = max(self._held_until, until)
        self.collector.is_patient = True

    def is_held(self, now: float) -> bool:
        return now < self._held_until

    def caused(self, rank: int) -> float:
        """The seconds by which the rank has made the average other rank wait."""
        return self._caused.get(rank, 0.0) / self._others

    def costs(self) -> dict[int, float]:
        """The same by rank, less hangs, checkpoints, expected waits and side threads."""
        return {rank: seconds / self._others for rank, seconds in self._cost.items()}

    def may_inherit(self, rank: int, since: float) -> bool:
        """Whether its lateness may be that of a rank for which it waited in an untimed operation."""
        return any(rank in each.may_inherit for each in self._slices if each.began_at >= since)

    def forget_costs(self) -> None:
        self._cost.clear()

    def extend(self, episode: Episode, since: float) -> None:
        running_time = self.timeline.running_time
        for each, following in itertools.pairwise(self._slices):
            if following.began_at >= since:
                caused = each.caused.get(episode.rank, 0) / self._others
                episode.count(running_time(each.began_at), running_time(following.began_at), caused)

    @property
    def _others(self) -> int:
        return max(len(self.waited) - 1, 1)

    def forget(self, channels: set[Channel]) -> None:
        self.collector.forget(channels)
        self.bandwidth.forget(channels)
        names = {self._names.pop(channel, None) for channel in channels}
        for key in [key for key in self.transfers if key[0] in names]:
            del self.transfers[key]
        self._sampled_steps = {key: each for key, each in self._sampled_steps.items() if key not in channels}
        self._leads = {key: lead for key, lead in self._leads.items() if key[0] not in channels}

    def settle(self, now: float, slice_seconds: float = _SLICE_SECONDS) -> bool:
        """True when there is a new window to judge."""
        is_held = self.collector.is_patient = self.is_held(now)
        rolled = not self._slices or (now - self._slices[-1].began_at >= slice_seconds and not is_held)
        if rolled:
            self._slices.append(_Slice(now))
        for timed, stands_for in self.collector.take_complete():
            self.bandwidth.add(timed)
            if timed.at > self._counted_from:
                self._charged_until = max(self._charged_until, timed.at)
                self._charge(timed, stands_for)
        return rolled

    def lateness(self, now: float) -> Lateness | None:
        def age(at: float) -> float:
            return self.timeline.running_time(now) - self.timeline.running_time(at)

        while self._slices and age(self._slices[0].began_at) > MAX_WINDOW_SECONDS:
            self._slices.popleft()
        while len(self._slices) > max(MAX_TOTALS // max(len(self.waited), 1), 4):
            self._slices.popleft()
        total, self._window_since = _Slice(now), now
        for each in reversed(self._slices):
            steps = total.samples.get(None) or max(total.samples.values(), default=0)
            # By the slice's end, since one that was held can be long.
            if age(self._window_since) > WINDOW_SECONDS - _SLICE_SECONDS and steps >= MIN_STEPS:
                break
            self._window_since = each.began_at
            if each.rounds or each.waited:
                total.began_at = each.began_at
                _merge(total, each)
        seconds = age(total.began_at)
        found = self._summarise(total, seconds) if total.caused and seconds > 0 else None
        return None if found and self._costs_nothing(found.rank) else found

    def _costs_nothing(self, late: int) -> bool:
        """Workers fetch on while their rank waits for a peer. If it waits for them too, they set the pace."""
        return any(rank != late for rank in self.starved)

    def _summarise(self, total: _Slice, seconds: float) -> Lateness:
        rank = max(total.caused, key=total.caused.__getitem__)
        sites = [site for site, samples in total.samples.items() if samples >= MIN_STEPS]
        site = max(sites, key=lambda s: total.causes[s, rank] / total.rounds[s], default=None)
        others = sorted(waited for number, waited in total.waited.items() if number != rank)
        return Lateness(
            rank=rank,
            seconds=seconds,
            caused=total.caused[rank] / max(len(others), 1),
            own_wait=total.waited[rank],
            usual_wait=others[(len(others) - 1) // 2] if others else 0.0,
            steps=total.rounds[site] if sites else 0,
            late_steps=min(total.causes[site, rank], total.rounds[site]),
            longest=total.longest[rank] / max(len(others), 1),
            waiting=tuple(sorted(n for n, s in total.waited.items() if n != rank and s > total.waited[rank])),
        )

    def _charge(self, timed: OperationTimings, stands_for: int) -> None:
        last = min(timed.timings, key=lambda timing: timing.seconds)
        # A server's ranks wait for a client, and not for their source.
        if self.is_serving and last.signature.hands_out:
            return
        weight = stands_for * max(timing.weight for timing in timed.timings)
        holds_training = self._holds_training(timed)
        if holds_training and last.seconds < self._hang_seconds:
            self.transfers[self._name_of(timed.channel), last.signature.op] += last.seconds * weight
        if not _shows_who_came_last(timed, last):
            return
        if last.step and not any(timing.blocking for timing in timed.timings):
            weight = min(weight, self._steps_stood_for(timed.channel, last.step))
        waits, charges = self._waits_and_charges(timed, last)
        for rank, wait in waits.items():
            self.waited[rank] += wait * weight
        for rank, seconds in charges.items():
            self._caused[rank] += seconds * weight
        if holds_training:
            self._count_cost(timed, last, waits, charges, weight, weight == stands_for)

    def _count_cost(
        self,
        timed: OperationTimings,
        last: Timing,
        waits: Seconds,
        charges: Seconds,
        weight: int,
        is_whole: bool,
    ) -> None:
        """Without `is_whole`, long operations too are only sampled, which misses most of each step."""
        current = self._slices[-1]
        most, longest = max(charges, key=charges.__getitem__), max(waits.values())
        if longest >= self._hang_seconds:
            self.timeline.add(
                Cause(Phase.LONG_WAIT, culprits=(most,)), self.timeline.earlier(timed.at, longest), timed.at
            )
            return
        if self._costs_nothing(most):
            return
        if last.may_inherit:
            current.may_inherit.add(last.rank)
        for rank, wait in waits.items():
            current.waited[rank] += wait * weight
        for rank, seconds in charges.items():
            self._cost[rank] += seconds * weight
            current.caused[rank] += seconds * weight
            current.longest[rank] = max(current.longest[rank], seconds)
        site = (
            self._name_of(timed.channel),
            last.signature.op,
            last.signature.elements,
            last.signature.call_site,
        )
        self.pauses.add(timed.at, site, most, charges[most] / self._others)
        if last.step and is_whole:
            self._count_step(last, charges, weight, current)
        elif site in current.rounds or len(current.rounds) < MAX_SITES:
            _count_round(current, site, charges, len(timed.timings) - 1, weight)

    def _name_of(self, channel: Channel) -> ChannelName:
        if channel not in self._names:
            group, members = channel.group or Group("", "", ()), channel.members
            others = group.incarnation, channel.backend, channel.tag, channel.variant, members[0], members[-1]
            self._names[channel] = ChannelName(
                group.name, group.description, bool(group.joint), len(members), others
            )
        return self._names[channel]

    def _holds_training(self, timed: OperationTimings) -> bool:
        if not all(timing.signature.flow == BACKGROUND for timing in timed.timings):
            self._main_thread_at = timed.at
        elif timed.at - self._main_thread_at < _MAIN_THREAD_SECONDS:
            return False
        return not any(timing.excused for timing in timed.timings)

    def _waits_and_charges(self, timed: OperationTimings, last: Timing) -> tuple[Seconds, Seconds]:
        waits, charges, origin = _seconds(), _seconds(), self._origins.get(last.rank, (None, 0))[0]
        for timing in timed.timings:
            wait = waits[timing.rank] = self._new_wait(timed.channel, timing, _lead(timing, last))
            inherited = min(wait, max(last.elsewhere - timing.elsewhere, 0.0))
            charges[last.rank] += wait - inherited
            passed_on = origin if origin != timing.rank else None
            if passed_on is not None:
                charges[passed_on] += inherited
            if (awaited := last.rank if 2 * inherited <= wait else passed_on) is not None:
                self._note_origin(timing.rank, awaited, wait)
        return waits, charges

    def _new_wait(self, channel: Channel, timing: Timing, lead: float) -> float:
        """A rank that does not block keeps its lead from one operation to the next, and pays for it once."""
        if timing.blocking or not timing.step:
            return lead
        step, counted = self._leads.get((channel, timing.rank), (0, 0.0))
        counted = counted if step == timing.step else 0.0
        self._leads[channel, timing.rank] = timing.step, max(counted, lead)
        return max(lead - counted, 0.0)

    def _steps_stood_for(self, channel: Channel, step: int) -> int:
        """A lead is paid for once in a step, so a sample of it stands for steps and not for operations."""
        known, steps = self._sampled_steps.get(channel, (step - 1, 1))
        if step > known:
            self._sampled_steps[channel] = step, (steps := step - known)
        return steps

    def _note_origin(self, rank: int, origin: int, wait: float) -> None:
        """A long wait outweighs the jitter that follows it, for a while."""
        known, weight = self._origins.get(rank, (origin, 0.0))
        if wait > weight / 2:
            self._origins[rank] = origin, wait
        elif wait:
            self._origins[rank] = known, weight * 0.95

    def _count_step(self, last: Timing, charges: Seconds, weight: int, current: _Slice) -> None:
        if last.step > self._step:
            if self._step:
                _count_round(current, None, self._step_charges, 1, last.step - self._step)
            self._step, self._step_charges = last.step, _seconds()
        for rank, seconds in charges.items():
            self._step_charges[rank] += seconds * weight


def _lead(timing: Timing, last: Timing) -> float:
    """Work between a call and its wait shortens the wait too, and holds nobody up."""
    lead = timing.seconds - last.seconds
    return max(min(lead, timing.span - last.span), 0.0) if timing.span and last.span else lead


def _shows_who_came_last(timed: OperationTimings, quickest: Timing) -> bool:
    signature = quickest.signature
    if timed.channel.kind is ChannelKind.PAIR:
        return all(timing.blocking for timing in timed.timings)
    if signature.op in ("broadcast", "scatter"):
        return quickest.rank == signature.root
    return signature.needs_everyone


def _count_round(current: _Slice, site: object, charges: Seconds, waiters: int, rounds: int) -> None:
    current.rounds[site] += rounds
    current.samples[site] += 1
    if charges:
        rank = max(charges, key=charges.__getitem__)
        if charges[rank] >= max(_SIGNIFICANT_SECONDS * waiters, sum(charges.values()) / 2):
            current.causes[site, rank] += 1 if site is None else rounds


def _merge(total: _Slice, part: _Slice) -> None:
    for mine, theirs in ((total.waited, part.waited), (total.caused, part.caused)):
        for rank, seconds in theirs.items():
            mine[rank] += seconds
    for rank, seconds in part.longest.items():
        total.longest[rank] = max(total.longest[rank], seconds)
    total.samples.update(part.samples)
    total.rounds.update(part.rounds)
    total.causes.update(part.causes)
