"""Traces a fault back to the surplus or skipped collective since which two ranks have been out of step.

Up to the fault both have made equally many calls. If one is about to make a call of which the other has made
more, it lags, and what it has made more of is the surplus. Counts need no comparing as the job runs, so this
works across hosts and however long ago they parted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from rankwatch.diagnosis.checks.finding import Finding, Parting
from rankwatch.diagnosis.model.calls import CallHistory, CallPath
from rankwatch.diagnosis.model.history import history_before, recent_history
from rankwatch.diagnosis.model.snapshot import ChannelKind, Track


@dataclasses.dataclass(frozen=True)
class SurplusCall(Parting):
    path: CallPath
    among: tuple[CallPath, ...]  # all that either side has called from
    more: int | None  # calls than the others made, or None if they made none


@dataclasses.dataclass(frozen=True)
class Branch(Parting):
    path: CallPath
    others_path: CallPath


@dataclasses.dataclass(frozen=True)
class StepsApart(Parting):
    ahead: int
    is_dated: bool  # they have been apart since its sequence number, and not just at it


@dataclasses.dataclass(frozen=True)
class _Calls:
    ranks: tuple[int, ...]  # those that it stands for
    history: CallHistory
    next: CallPath | None


def compared_tracks(finding: Finding) -> tuple[Track, ...]:
    """That of a named rank and one from another side, or none."""
    focus = finding.focus
    if focus is None or focus.channel.kind is not ChannelKind.COLLECTIVE or focus.channel.is_setup:
        return ()
    tracks, named = focus.channel.tracks, set(finding.named)
    firsts = [next((tracks[n] for n in side.ranks if n in tracks), None) for side in finding.sides]
    there = [track for track in dict.fromkeys(firsts) if track and track.reached >= focus.sequence - 1]
    there.sort(key=lambda track: track.rank.number not in named)
    if len(there) < 2 or not focus.channel.aligned or there[0].rank.number not in named:
        return ()
    return there[0], next((track for track in there[1:] if track.rank.number not in named), there[1])


def with_parting(finding: Finding) -> Finding:
    tracks = compared_tracks(finding)
    if not tracks or finding.focus is None:
        return finding
    before = finding.focus.sequence
    sides = [
        next(side.ranks for side in finding.sides if track.rank.number in side.ranks) for track in tracks
    ]
    partings = [*_by_path(tracks, sides, before), *_by_step(tracks, sides, before)]
    if not partings:
        return finding
    partings.sort(key=lambda parting: parting.sequence)  # a line says more than a step
    # A rank that died or is held up may have been out of step too, but that is not why.
    leads = finding.points_at == "code" and not any(
        track.rank.departure and track.rank.departure.exception and track.reached < before for track in tracks
    )
    return dataclasses.replace(finding, partings=tuple(partings), began_at_parting=leads)


def _by_path(tracks: tuple[Track, ...], sides: list[tuple[int, ...]], before: int) -> Iterator[Parting]:
    histories = [history_before(track, before) or CallHistory(before, before) for track in tracks]
    if histories[0].first != histories[1].first:
        first = max(
            recent_history(track, max(each.first for each in histories), before).first for track in tracks
        )
        histories = [recent_history(track, first, before) for track in tracks]
    signatures = [track.signature(before) for track in tracks]
    odd, usual = (
        _Calls(ranks, history, signature.path if signature else None)
        for ranks, history, signature in zip(sides, histories, signatures, strict=True)
    )
    twins = _twins(odd, usual)
    if (
        found := _surplus(odd, usual, twins)
        or _surplus(usual, odd, {b: a for a, b in twins.items()})
        or _branch(odd, usual, twins)
    ):
        yield found


def _twins(one: _Calls, other: _Calls) -> dict[CallPath, CallPath]:
    """Paths that only one has and that began together, as barriers in both arms of a branch on the rank."""
    only_ones, only_others = (
        {
            use.first: path
            for path, use in a.history.uses.items()
            if path not in b.history.uses and path != b.next
        }
        for a, b in ((one, other), (other, one))
    )
    return {path: only_others[first] for first, path in only_ones.items() if first in only_others}


def _surplus(lagging: _Calls, leading: _Calls, twins: dict[CallPath, CallPath]) -> Parting | None:
    own, theirs = lagging.history.uses, leading.history.uses

    def excess(path: CallPath) -> int:
        counterpart = theirs.get(twins.get(path, path))
        return (own[path].calls if path in own else 0) - (counterpart.calls if counterpart else 0)

    if lagging.next is None or excess(lagging.next) >= 0:
        return None
    more = [path for path in own if excess(path) > 0]
    if not more:
        return None
    path = min(more, key=lambda each: (each in theirs or each in twins, own[each].last))
    use, alone = own[path], path not in theirs and path not in twins
    among = (*own, *theirs, *filter(None, [lagging.next, leading.next]))
    sequence, surplus = (use.first, None) if alone else (use.last, excess(path))
    return SurplusCall(sequence, lagging.ranks, leading.ranks, path, among, surplus)


def _branch(odd: _Calls, usual: _Calls, twins: dict[CallPath, CallPath]) -> Parting | None:
    """They have come from different places in every call since, and still do."""
    if odd.next is None or usual.next is None or odd.next == usual.next:
        return None
    uses, sequence, found = odd.history.uses, odd.history.before, None
    by_last = {uses[path].last: path for path in twins}
    while (path := by_last.get(sequence - 1)) is not None and uses[path].last - uses[path].first < uses[
        path
    ].calls:
        sequence, found = uses[path].first, path
    if found is None or sequence == odd.history.first:
        return None
    return Branch(sequence, odd.ranks, usual.ranks, found, twins[found])


def _by_step(tracks: tuple[Track, ...], sides: list[tuple[int, ...]], before: int) -> Iterator[Parting]:
    odd, usual = (track.operation(before) for track in tracks)
    if not odd or not usual:
        odd, usual = (track.operation(before - 1) for track in tracks)
    if odd and usual and odd.step != usual.step:
        numbers = {track.rank.number for track in tracks}
        apart = (
            each.sequence
            for each in tracks[0].channel.divergences
            if sum(not numbers.isdisjoint(ranks) for ranks in each.ranks_by_value.values()) > 1
        )
        since = next(apart, None)
        yield StepsApart(since or odd.sequence, sides[0], sides[1], odd.step - usual.step, bool(since))
