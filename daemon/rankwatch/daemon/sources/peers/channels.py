"""Channels and their groups, as a host defines them to its lead and as the lead keeps them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from rankwatch.daemon.sources.decoding import joint_from, short
from rankwatch.daemon.sources.validation import MAX_MEMBERSHIPS_PER_JOB, require, require_ranks, within
from rankwatch.diagnosis.model.prune import remove_channels
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group, Job
from rankwatch.proto import ring as layout
from rankwatch.proto.v1 import peer_pb2 as peer
from rankwatch.proto.v1.ingest_pb2 import JointMembership

MAX_CHANNELS_PER_JOB = 1_000_000

_KINDS = {kind.value: kind for kind in ChannelKind}


def define_channel(number: int, channel: Channel) -> peer.ChannelDefinition:
    message = peer.ChannelDefinition(
        id=number, kind=channel.kind.value, backend=channel.backend, tag=channel.tag, variant=channel.variant
    )
    if group := channel.group:
        message.group, message.description, message.incarnation = (
            group.name,
            group.description,
            group.incarnation,
        )
        message.member_runs.extend(itertools.chain.from_iterable(layout.pack_ranks(group.members)))
        message.timeout_seconds = group.timeout or 0
        if group.joint:
            message.joint.CopyFrom(JointMembership(**dataclasses.asdict(group.joint)))
    if channel.kind is ChannelKind.PAIR:
        message.pair.extend(channel.members)
    return message


class Channels:
    """The job's groups and channels, each made once however many hosts define it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._memberships = 0
        self._hosts: dict[Channel, set[str]] = defaultdict(set)  # that have defined it
        self._members: dict[Group, frozenset[int]] = {}

    def is_member(self, channel: Channel, rank: int) -> bool:
        if channel.kind is ChannelKind.PAIR:
            return rank in channel.members
        return channel.group is None or rank in self._members.get(channel.group, ())

    def define(self, message: peer.ChannelDefinition, host: str) -> Channel:
        require(message.kind in _KINDS, "a channel has an unknown kind")
        kind, pair, job = _KINDS[message.kind], tuple(message.pair), self._job
        group = None if kind is ChannelKind.CREATION else self._group(message)
        key = kind, group, short(message.backend), message.tag, pair, short(message.variant)
        if key not in job.channels:
            within(len(job.channels) + 1, MAX_CHANNELS_PER_JOB, "channels in a job")
            require(len(pair) == 2 * (kind is ChannelKind.PAIR), "a pair needs a source and a destination")
            require_ranks(pair, job.world_size, "a pair")
            members = pair or (group.members if group else range(job.world_size))
            job.channels[key] = Channel(kind, group, key[2], members, message.tag, variant=key[5])
        self._hosts[job.channels[key]].add(host)
        return job.channels[key]

    def retire(self, channels: Iterable[Channel], host: str) -> set[Channel]:
        """Returns those that no host has any more, which are gone."""
        job, gone = self._job, set()
        for channel in self._hosts.keys() & set(channels):
            channel.partly_forgotten = True
            self._hosts[channel].discard(host)
            if not self._hosts[channel]:
                gone.add(channel)
                del self._hosts[channel]
        if gone:
            remove_channels(job, gone)
            used = {channel.group for channel in job.channels.values()}
            job.groups = {key: group for key, group in job.groups.items() if group in used}
            self._members = {group: self._members[group] for group in job.groups.values()}
            self._memberships = sum(map(len, self._members.values()))
        return gone

    def _group(self, message: peer.ChannelDefinition) -> Group:
        runs, job = tuple(message.member_runs), self._job
        key = short(message.group), runs, message.incarnation
        if key not in job.groups:
            require(runs and len(runs) % 3 == 0 and min(runs[2::3]) > 0, "a group's members are malformed")
            within(sum(runs[2::3]), job.world_size, "members in a group")
            within(
                self._memberships + sum(runs[2::3]), MAX_MEMBERSHIPS_PER_JOB, "memberships in a job's groups"
            )
            members = tuple(layout.unpack_ranks(list(runs[at : at + 3]) for at in range(0, len(runs), 3)))
            require(
                min(members) >= 0 and len(set(members)) == len(members), "a group's members are not distinct"
            )
            require_ranks(members, job.world_size, "a group")
            require(0 <= message.timeout_seconds < math.inf, "a group's timeout must be finite")
            self._memberships += len(members)
            job.has_joint_groups |= message.HasField("joint")
            job.groups[key] = Group(
                key[0],
                short(message.description),
                members,
                message.timeout_seconds or None,
                message.incarnation,
                joint_from(message),
            )
            self._members[job.groups[key]] = frozenset(members)
        return job.groups[key]
