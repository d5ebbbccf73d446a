"""Joins hardware events to a finding, by GPU and host and within the fault's time.

It runs each time that an incident is written, not when its finding is made: a final finding stays as it is,
and evidence may come after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.checks.contained import IN_FLIGHT_SECONDS, may_be_a_neighbours_victim
from rankwatch.diagnosis.checks.context import error_of
from rankwatch.diagnosis.checks.finding import Finding, Ranks
from rankwatch.diagnosis.model.hardware import NVLINK_XIDS, HardwareEvent
from rankwatch.diagnosis.model.snapshot import Job, Rank, Track
from rankwatch.proto.hardware import HardwareKind

MAX_JOINED_EVENTS = 16

# No event explains a mismatch or a deadlock.
_KINDS = ("stuck", "absent", "exited", "failed", "unreachable")
# How long before a fault its cause can be, if the rank is known to have finished nothing since, and if not.
_LONG_BEFORE_SECONDS, _BEFORE_SECONDS = 120.0, 10.0
# Counters are read every 5 s. The driver can take much longer to give up on a GPU that hangs.
_AFTER_SECONDS, _AFTER_SECONDS_IF_NAMED = 10.0, 60.0
# Of the time over which a straggler is judged.
_THROTTLED_SHARE = 1 / 3


@dataclass(frozen=True)
class JoinedEvent:
    event: HardwareEvent
    rank: int | None  # None for a port, which is the whole host's
    host: str
    points_at: str  # in this incident
    seconds_before: float | None  # the fault began. None where the fault has no beginning


@dataclass(frozen=True)
class HardwareVerdict:
    events: tuple[JoinedEvent, ...] = ()  # those that explain the fault first
    causes: tuple[JoinedEvent, ...] = ()
    suspects: Ranks = ()  # where the finding names nobody


class _Period(NamedTuple):
    """In which the fault arose."""

    since: float
    until: float


def join_hardware(finding: Finding, job: Job) -> HardwareVerdict:
    reporters = [rank for rank in job.ranks.values() if rank.hardware]
    if not reporters:
        return HardwareVerdict()
    if finding.kind == "straggler":
        return _verdict(finding, list(_throttling(finding, job, reporters)), ())
    ranks = [job.ranks[number] for number in _concerned(finding, job) if number in job.ranks]
    if finding.kind not in _KINDS or (period := _period(finding, ranks)) is None:
        return HardwareVerdict()
    events = [*_of_gpus(finding, ranks, period), *_of_ports(finding, job, ranks, reporters, period)]
    events.sort(key=lambda joined: (_weight(joined), joined.event.began_at))
    may_name = not finding.named and finding.kind != "unreachable"
    return _verdict(finding, events, _suspects(events, ranks) if may_name else ())


def _verdict(finding: Finding, events: list[JoinedEvent], suspects: Ranks) -> HardwareVerdict:
    causes, kept = _causes(events), tuple(events[:MAX_JOINED_EVENTS])
    # An error's text that proves the hardware faulty outweighs an application's Xid.
    if not causes or (finding.points_at, causes[0].points_at) == ("hardware", "code"):
        return HardwareVerdict(kept)
    return HardwareVerdict(kept, tuple(causes), suspects)


def _weight(joined: JoinedEvent) -> tuple[int, bool]:
    """Lowest first. A GPU that fails also takes its neighbours' links down, and faults their kernels."""
    return ("hardware", "code", "neither").index(joined.points_at), joined.event.is_of_a_link


def _causes(events: list[JoinedEvent]) -> list[JoinedEvent]:
    return [e for e in events if e.points_at != "neither" and _weight(e) == _weight(events[0])]


def _suspects(events: list[JoinedEvent], ranks: list[Rank]) -> Ranks:
    """Nobody if it would be everybody."""
    causes = _causes(events)
    hosts = {each.host for each in causes if each.rank is None}
    numbers = {each.rank for each in causes}
    found = sorted(rank.number for rank in ranks if rank.number in numbers or rank.placement.host in hosts)
    return tuple(found) if len(found) < len(ranks) else ()


def _concerned(finding: Finding, job: Job) -> Iterable[int]:
    """The ranks whose hardware can be the cause. Those that only wait for others are not among them."""
    if finding.culprits:
        return finding.named
    suspects = (job.ranks[number] for number in finding.suspects if number in job.ranks)
    if hosts := {rank.placement.host for rank in suspects if may_be_a_neighbours_victim(rank)}:
        return sorted(
            {*finding.suspects, *(n for n, rank in job.ranks.items() if rank.placement.host in hosts)}
        )
    # The link that keeps their data from some members may have failed at the sender's end.
    if finding.suspects and not (finding.kind == "stuck" and _is_in_communication(finding)):
        return finding.suspects
    members = finding.focus.channel.examined if finding.focus and finding.kind != "unreachable" else ()
    return sorted({*members, *finding.suspects, *(number for side in finding.sides for number in side.ranks)})


def _period(finding: Finding, ranks: list[Rank]) -> _Period | None:
    times = []
    if finding.kind == "unreachable":
        times += [rank.heard_until for rank in ranks]
    elif focus := finding.focus:
        parts = (track.operation(focus.sequence) for track in focus.channel.tracks.values())
        times += [at for op in (focus, *parts) if op for at in (op.started_at, op.reached_at) if at]
    if finding.kind == "exited":
        times += [rank.departure.left_at for rank in ranks if rank.departure]
    elif finding.kind == "failed":
        # A timeout comes long after its cause.
        errors = [error for rank in ranks if (error := error_of(rank))]
        ends = [e.at for e in errors if e.failure.code is not FailureCode.TIMEOUT or not times]
        times += sorted(ends)[:1]
    times = list(filter(math.isfinite, times))
    return _Period(min(times), max(times)) if times else None


def _earliest_cause(period: _Period, tracks: Iterable[Track]) -> float:
    """An event is old if an operation that started after it has finished."""
    starts = [op.started_at for track in tracks if (op := track.operation(track.finished))]
    if not starts:
        return period.since - _BEFORE_SECONDS
    return max(max(starts) - IN_FLIGHT_SECONDS, period.since - _LONG_BEFORE_SECONDS)


def _of_gpus(finding: Finding, ranks: list[Rank], period: _Period) -> Iterator[JoinedEvent]:
    until = period.until + (_AFTER_SECONDS_IF_NAMED if finding.named else _AFTER_SECONDS)
    for rank in (rank for rank in ranks if rank.hardware):
        since = _earliest_cause(period, (t for t in rank.tracks if t.channel.is_nccl))
        events = [
            each
            for each in rank.hardware
            if not each.kind.is_of_a_port
            and (since <= each.began_at or each.kind is HardwareKind.GPU_LOST)  # nothing can outlive that
            and each.began_at <= until
        ]
        to_reset = {each.device for each in events if each.kind is HardwareKind.RESET_NEEDED}
        for event in events:
            points_at = (
                "hardware" if event.xid in NVLINK_XIDS and event.device in to_reset else event.points_at
            )
            counts = not event.is_of_a_link or _is_in_communication(finding)
            yield _joined(event, rank, period, points_at if counts else "neither")


def _of_ports(
    finding: Finding, job: Job, ranks: list[Rank], reporters: list[Rank], period: _Period
) -> Iterator[JoinedEvent]:
    focus, by_host = finding.focus, {rank.placement.host: rank for rank in ranks}
    members = focus.channel.members if focus else range(job.world_size)
    hosts = {job.ranks[number].placement.host if number in job.ranks else None for number in members}
    counts = len(hosts) > 1 and _is_in_communication(finding)
    seen = set()
    for reporter in reporters:
        if (rank := by_host.get(reporter.placement.host)) is None:
            continue
        since = _earliest_cause(period, (t for t in rank.tracks if focus and t.channel is focus.channel))
        for event in (each for each in reporter.hardware if each.kind.is_of_a_port):
            key = rank.placement.host, event.kind, event.device, event.detail
            if since <= event.began_at <= period.until + _AFTER_SECONDS and key not in seen:
                seen.add(key)  # several relays of a host may have reported it
                yield _joined(event, rank, period, event.points_at if counts else "neither")


def _is_in_communication(finding: Finding) -> bool:
    """Nothing shows that a rank has stayed away or failed by itself."""
    if finding.kind == "stuck":
        return not (finding.focus and finding.focus.reached is False)
    return finding.kind == "unreachable" or (
        finding.kind == "failed" and not finding.culprits and finding.points_at != "code"
    )


def _joined(event: HardwareEvent, rank: Rank, period: _Period, points_at: str) -> JoinedEvent:
    number = None if event.kind.is_of_a_port else rank.number
    return JoinedEvent(event, number, rank.placement.host, points_at, period.since - event.began_at)


def _throttling(finding: Finding, job: Job, reporters: list[Rank]) -> Iterator[JoinedEvent]:
    judged = job.lateness or job.pausing
    seconds = judged.seconds if judged else 0.0
    throttled = {rank.number: events for rank in reporters if (events := _long_throttling(rank, seconds))}
    # What most GPUs have in common does not make one of them the slowest.
    is_unusual = 2 * len(throttled.keys() - set(finding.named)) < len(job.ranks) - len(finding.named)
    for number in (number for number in finding.named if number in throttled):
        host = job.ranks[number].placement.host
        yield JoinedEvent(throttled[number][-1], number, host, "hardware" if is_unusual else "neither", None)


def _long_throttling(rank: Rank, seconds: float) -> list[HardwareEvent]:
    """Its spells in the last `seconds`, if together they take enough of them."""
    now = rank.polled_at
    overlaps = {
        event: (now if event.ongoing else event.last_at) - max(event.began_at, now - seconds)
        for event in rank.hardware
        if event.kind is HardwareKind.THROTTLED
    }
    recent = [event for event, overlap in overlaps.items() if overlap > 0]
    return recent if sum(overlaps[event] for event in recent) >= _THROTTLED_SHARE * seconds else []
