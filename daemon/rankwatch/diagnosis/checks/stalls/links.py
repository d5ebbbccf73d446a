"""Whether a link that has failed could be why ranks are behind.

Such a link keeps the data of a collective from all members that get theirs through it, while others finish.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from rankwatch.diagnosis.checks.stalls.wait_graph import WaitPoint
from rankwatch.diagnosis.checks.waits import is_overtaken, is_unreached
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Job, State, Track


def finishers_of(point: WaitPoint) -> tuple[int, ...]:
    """Members whose finishing proves that all the others had done their part."""
    operation = point.operation
    signature, channel = operation.signature, operation.channel
    if channel.kind is not ChannelKind.COLLECTIVE or not channel.aligned or signature is None:
        return ()
    if not signature.needs_everyone:
        return ()
    # Where the operation itself or its end is not known, the member's counter shows it.
    return tuple(
        number
        for number, theirs in sorted(point.attendance.present.items())
        if (
            theirs.state is State.FINISHED
            if theirs and not (theirs.state is State.UNOBSERVED and channel.is_nccl)
            else channel.tracks[number].finished >= operation.sequence
        )
    )


def is_alone(point: WaitPoint) -> bool:
    """All members but the one that waits in it are known to be past it."""
    found, channel = point.attendance, point.operation.channel
    if len(point.waiters) > 1 or found.unheard or len(finishers_of(point)) < len(found.present) - 1:
        return False
    if (sample := channel.sample) is None:
        return True
    # A rank waits in its oldest operation, so one that waits in another is past this one.
    return len(sample.waiters.get(point.operation.sequence, ())) <= 1 and all(
        member in found.present or member in sample.waiting for member in channel.members
    )


def may_share_a_link(job: Job, numbers: Iterable[int]) -> set[int]:
    """Those of the ranks of which several may still be inside one group's collective, unseen."""
    inside: dict[Channel, list[int]] = defaultdict(list)
    for number in numbers:
        for track in filter(_may_be_inside, job.ranks[number].tracks):
            inside[track.channel].append(number)
    return {number for members in inside.values() if len(members) > 1 for number in members}


def _may_be_inside(track: Track) -> bool:
    if not track.channel.is_nccl or track.channel.kind is not ChannelKind.COLLECTIVE or track.closed_at:
        return False
    first = next(iter(track.pending.values()), None)
    if first and first.end_hidden and not is_unreached(first):
        return not is_overtaken(track.rank, first)
    last = track.operation(first.sequence - 1 if first else track.started)
    return track.last_end_unobserved and not (last and is_overtaken(track.rank, last))
