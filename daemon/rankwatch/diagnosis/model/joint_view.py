"""One snapshot of several jobs that a group joins, as one of them sees it.

Each member of a joint group has channels of its own in its job. Here they become shared ones, and the ranks
of the other jobs get numbers beyond the job's own, so that every check follows waits across them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from rankwatch.common.limits import MAX_WORLD_SIZE
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.foreign_ranks import ForeignRank
from rankwatch.diagnosis.model.reconcile import align, compare_after
from rankwatch.diagnosis.model.snapshot import (
    NEVER,
    Channel,
    ChannelKind,
    Group,
    Job,
    Joint,
    Operation,
    Rank,
    Track,
)

# The `variant` of a member's own channel, followed by the peer's place.
SEND, RECEIVE, RECEIVE_ANY = "send", "receive", "receive-any"

_COPIED_OPERATIONS = 8

Numbering = Callable[[int], int]
ChannelKey = tuple[object, ...]


def joint_of(channel: Channel) -> Joint | None:
    return channel.group.joint if channel.group else None


def joint_tracks(job: Job) -> Iterable[tuple[Joint, Track]]:
    for channel in job.channels.values():
        if joint := joint_of(channel):
            yield from ((joint, track) for track in channel.tracks.values())


def identity(joint: Joint, track: Track) -> object:
    return joint.key or track.channel.group


def shared_key(joint: Joint, track: Track) -> ChannelKey:
    """Equal for the tracks that belong on one channel."""
    channel = track.channel
    role, _, peer = channel.variant.partition(" ")
    if role in (SEND, RECEIVE) and peer.isdecimal():
        ends = (joint.place, int(peer)) if role == SEND else (int(peer), joint.place)
    else:
        ends = (joint.place, -1) if role else (-1, -1)
    return identity(joint, track), joint.size, channel.backend, channel.tag, *ends


def joint_view(home: Job, others: Mapping[str, Job], agreed: Mapping[ChannelKey, int]) -> Job:
    """`others` are by name. `agreed` says how far the shared channels have been compared."""
    view = dataclasses.replace(home, ranks={}, channels={}, first_heard_at=NEVER)
    numberings: list[tuple[Job, Numbering]] = [(home, int)]
    numberings += [(job, _numbering(name, at)) for at, (name, job) in enumerate(others.items(), 1)]
    for job, number_of in numberings:
        _add_job(view, job, number_of, is_home=job is home)
    parts = [
        (joint, track, view.ranks[number_of(track.rank.number)])
        for job, number_of in numberings
        for joint, track in joint_tracks(job)
        # A rank that cannot watch all its groups may use this one on, unseen.
        if track.closed_at is None or not track.rank.has_unseen_calls
    ]
    groups = _shared_groups(parts, first_free=len(numberings) * MAX_WORLD_SIZE)
    for joint, track, rank in parts:
        key, group = shared_key(joint, track), groups[identity(joint, track), joint.size]
        if key not in view.channels:
            view.channels[key] = _shared_channel(group, track.channel, key[-2:])
            compare_after(view.channels[key], agreed.get(key, 0))
            view.channels[key].disagreed_since = NEVER  # members that are not watched are not waited for
        if rank.number not in view.channels[key].tracks:
            _copy_track(track, rank, view.channels[key], group.members.__getitem__, joint.size)
    align(view)
    return view


def _numbering(name: str, index: int) -> Numbering:
    return lambda number: ForeignRank(index * MAX_WORLD_SIZE + number, number, name)


def _add_job(view: Job, job: Job, number_of: Numbering, is_home: bool) -> None:
    for number, rank in job.ranks.items():
        own = [track for track in rank.tracks if is_home and not joint_of(track.channel)]
        failed = rank.failed if rank.failed and rank.failed.track in own else None
        copy = dataclasses.replace(rank, number=number_of(number), tracks=own, failed=failed)
        view.ranks[copy.number] = copy
    for channel in (each for each in job.channels.values() if not joint_of(each)):
        if is_home:
            view.channels[channel] = channel
            continue
        members = tuple(map(number_of, channel.members))
        view.channels[channel] = dataclasses.replace(
            channel, members=members, tracks={}, histories={}, divergences=[]
        )
        for number, track in channel.tracks.items():
            _copy_track(
                track, view.ranks[number_of(number)], view.channels[channel], number_of, job.world_size
            )


def _shared_groups(parts: Sequence[tuple[Joint, Track, Rank]], first_free: int) -> dict[object, Group]:
    places: dict[object, dict[int, int]] = {}
    for joint, track, rank in parts:
        places.setdefault((identity(joint, track), joint.size), {})[joint.place] = rank.number
    groups: dict[object, Group] = {}
    free = itertools.count(first_free)
    for joint, track, _ in parts:
        if (key := (identity(joint, track), joint.size)) not in groups and track.channel.group:
            known = places[key]
            members = (
                known[at] if at in known else ForeignRank(next(free), at, "") for at in range(joint.size)
            )
            groups[key] = dataclasses.replace(track.channel.group, members=tuple(members))
    return groups


def _shared_channel(group: Group, own: Channel, ends: Sequence[object]) -> Channel:
    places = [place for place in ends if isinstance(place, int) and 0 <= place < len(group.members)]
    kind = (ChannelKind.COLLECTIVE, ChannelKind.ANY_SOURCE, ChannelKind.PAIR)[len(places)]
    members = tuple(group.members[place] for place in places) if kind is ChannelKind.PAIR else group.members
    return Channel(kind, group, own.backend, members, own.tag)


def _copy_track(track: Track, rank: Rank, channel: Channel, number_of: Numbering, size: int) -> None:
    """With its unfinished operations, its last few, and the first few that are not agreed on."""
    copy = dataclasses.replace(track, rank=rank, channel=channel, pending={}, recent={}, blocks=())
    channel.tracks[rank.number], channel.finished = copy, max(channel.finished, track.finished)
    rank.tracks.append(copy)
    starts = track.started - _COPIED_OPERATIONS + 1, channel.agreed + 1
    nearby = (track.operation(start + index) for start in starts for index in range(_COPIED_OPERATIONS))
    failed = track.rank.failed if track.rank.failed and track.rank.failed.track is track else None
    batches: dict[float, Operation] = {
        op.queued_at: op.batch for each in rank.tracks for op in each.recent.values() if op.batch
    }
    for operation in sorted(
        filter(None, {*track.pending.values(), *nearby, failed}), key=lambda op: op.sequence
    ):
        signature = operation.signature and _renumbered(operation.signature, number_of, size)
        made = copy.recent[operation.sequence] = dataclasses.replace(
            operation, track=copy, signature=signature
        )
        made.batch = operation.batch and batches.setdefault(operation.queued_at, made)
        if operation.sequence in track.pending:
            copy.pending[operation.sequence] = made
        if operation is failed:
            rank.failed = made


def _renumbered(signature: Signature, number_of: Numbering, size: int) -> Signature:
    if signature.root is None and not signature.members:
        return signature
    root = number_of(signature.root) if signature.root is not None and signature.root < size else None
    members = tuple(number_of(member) for member in signature.members if member < size)
    return dataclasses.replace(signature, root=root, members=members)
