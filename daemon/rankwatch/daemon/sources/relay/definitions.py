"""What a stream's ids stand for: its groups, lanes, signatures and failures."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.common import limits
from rankwatch.daemon.sources.decoding import (
    failure_of,
    joint_from,
    path_of,
    short,
    signature_of,
)
from rankwatch.daemon.sources.totals import OpTotals, RankTotals
from rankwatch.daemon.sources.validation import MAX_DEVICES_PER_RANK, MAX_MEMBERSHIPS_PER_JOB, require, within
from rankwatch.diagnosis.model import joint_view
from rankwatch.diagnosis.model.calls import CallPath, Signature
from rankwatch.diagnosis.model.reconcile import add_track, compare_after
from rankwatch.diagnosis.model.snapshot import (
    Channel,
    ChannelKind,
    Failure,
    Group,
    Job,
    Rank,
    Track,
)
from rankwatch.proto.v1 import ingest_pb2 as ingest

# The hooks define a signature again before they have used up this much, so none in use is lost.
MAX_DEFINITION_BYTES = 4 * 1024 * 1024

_SMALLEST_DEFINITION_BYTES = 128
_JOINT_ROLES = {
    ingest.LANE_KIND_SEND: joint_view.SEND,
    ingest.LANE_KIND_RECEIVE: joint_view.RECEIVE,
    ingest.LANE_KIND_RECEIVE_ANY: joint_view.RECEIVE_ANY,
}


class GraphPart(NamedTuple):
    signatures: Sequence[int]
    places: Sequence[int]


class TimedStart(NamedTuple):
    signature: Signature
    at: float
    step: int
    span: float = 0.0  # from the call to the end of the job's wait for it


@dataclass(slots=True, eq=False)
class LaneState:
    track: Track
    involves_others: bool
    is_setup: bool
    is_timed: bool  # its durations can be compared with the other members'
    totals_by_op: defaultdict[str, OpTotals]
    being_timed: dict[int, TimedStart] = field(default_factory=dict)
    replays: dict[int, int] = field(default_factory=dict)  # unfinished: how many operations, by the last


class Definitions:
    def __init__(self, job: Job, rank: Rank, totals: RankTotals) -> None:
        self.lanes: dict[int, LaneState] = {}
        self.groups: dict[int, Group] = {}
        self.signatures: dict[int, Signature] = {}
        self.failures: dict[int, Failure] = {}
        self.graph_parts: dict[int, GraphPart] = {}
        self._paths: dict[int, CallPath] = {}
        self._devices: set[str] = set()
        self._job = job
        self._rank = rank
        self._totals = totals
        self._sizes: OrderedDict[int, int] = OrderedDict()
        self._bytes = 0

    def take(self, batch: ingest.Batch) -> None:
        within(len(self.groups) + len(batch.groups), limits.MAX_GROUPS_PER_RANK, "groups on one rank")
        within(len(self.lanes) + len(batch.lanes), limits.MAX_LANES_PER_RANK, "lanes on one rank")
        for group in batch.groups:
            self._add_group(group)
        for lane in batch.lanes:
            self._add_lane(lane)
        within(len(self._devices) + len(batch.devices), MAX_DEVICES_PER_RANK, "GPUs of one rank")
        for device in batch.devices:
            self._add_device(device)
        for path in batch.paths:
            self._make_room(path.id, path.ByteSize())
            self._paths[path.id] = path_of(path)
        for signature in batch.signatures:
            self._make_room(signature.id, signature.ByteSize())
            self.signatures[signature.id] = signature_of(signature, self._paths)
            self._note_device(self.signatures[signature.id])
        for part in batch.graph_parts:
            require(
                0 < len(part.places) == len(part.signatures),
                "a graph's columns are empty or differ in length",
            )
            within(len(part.places), limits.MAX_OPERATIONS_PER_GRAPH, "operations in a graph")
            self._make_room(part.id, part.ByteSize())
            self.graph_parts[part.id] = GraphPart(part.signatures[:], part.places[:])
        for failure in batch.failures:
            self._make_room(failure.id, failure.ByteSize())
            self.failures[failure.id] = failure_of(failure)

    def _make_room(self, new_id: int, size: int) -> None:
        self._bytes -= self._sizes.pop(new_id, 0)
        self._sizes[new_id] = max(size, _SMALLEST_DEFINITION_BYTES)
        self._bytes += self._sizes[new_id]
        while self._bytes > MAX_DEFINITION_BYTES and len(self._sizes) > 1:
            oldest, freed = self._sizes.popitem(last=False)
            self._bytes -= freed
            self.signatures.pop(oldest, None)
            self.failures.pop(oldest, None)
            self.graph_parts.pop(oldest, None)
            self._paths.pop(oldest, None)

    def _add_device(self, message: ingest.Device) -> None:
        device, uuid, placement = short(message.device), short(message.uuid), self._rank.placement
        self._devices.add(device)
        if uuid and not message.may_be_shared:
            self._rank.exclusive_gpus[device] = uuid
        if not placement.gpu_uuid:
            placement.device, placement.gpu_uuid, placement.gpu_name = device, uuid, short(message.name)

    def _note_device(self, signature: Signature) -> None:
        placement = self._rank.placement
        if signature.device and placement.device in ("", "cpu"):
            placement.device = signature.device

    def _add_group(self, message: ingest.Group) -> None:
        require(message.id not in self.groups, f"group {message.id} is defined twice")
        require(self._rank.number in message.members, "a rank reports a group that it is no member of")
        name, members = short(message.name), tuple(message.members)
        # A hashed name comes back when a group is destroyed and made again.
        key = name, members, message.incarnation
        groups, joint = self._job.groups, joint_from(message)
        require(not joint or len(members) == 1, "a joint group names other members than its rank")
        self._job.has_joint_groups |= joint is not None
        if key not in groups:
            memberships = len(members) + sum(len(group.members) for group in groups.values())
            within(memberships, MAX_MEMBERSHIPS_PER_JOB, "memberships in the groups of a job")
            groups[key] = Group(
                name, short(message.description), members, message.timeout_seconds or None, key[2], joint
            )
        self.groups[message.id] = groups[key]

    def _add_lane(self, message: ingest.Lane) -> None:
        require(message.id not in self.lanes, f"lane {message.id} is defined twice")
        channel, rank = self._channel(message), self._rank
        require(rank.number not in channel.tracks, f"lane {message.id} repeats an earlier lane")
        to_itself = channel.kind is ChannelKind.PAIR and message.peer == rank.number
        track = Track(
            rank,
            channel,
            base=message.base,
            base_is_exact=not message.base_is_inexact,
            counted=not message.uncounted and not to_itself,
            started=message.base,
            finished=message.base,
        )
        add_track(track)
        joint, in_job = joint_view.joint_of(channel), len(channel.members) > 1 and not to_itself
        involves_others = joint.size > 1 if joint else in_job
        self.lanes[message.id] = LaneState(
            track, involves_others, channel.is_setup, in_job and bool(channel.group), self._totals.of(track)
        )

    def _channel(self, lane: ingest.Lane) -> Channel:
        own, backend, group = self._rank.number, short(lane.backend), None
        members: Sequence[int]
        detail: object = None
        if lane.kind == ingest.LANE_KIND_GROUP_CREATION:
            kind, members, detail = ChannelKind.CREATION, range(self._job.world_size), lane.uncounted
        else:
            require(lane.group in self.groups, f"lane {lane.id} names the undefined group {lane.group}")
            group = self.groups[lane.group]
            if group.joint:
                require(lane.peer < group.joint.size, f"the peer of lane {lane.id} is not in its group")
                role = _JOINT_ROLES.get(lane.kind)
                kind, members, detail = (
                    ChannelKind.COLLECTIVE,
                    group.members,
                    f"{role} {lane.peer}" if role else "",
                )
            elif lane.kind == ingest.LANE_KIND_COLLECTIVE:
                kind, members = ChannelKind.COLLECTIVE, group.members
            elif lane.kind == ingest.LANE_KIND_RECEIVE_ANY:
                kind, members, detail = ChannelKind.ANY_SOURCE, group.members, own
            else:
                known = lane.kind in (ingest.LANE_KIND_SEND, ingest.LANE_KIND_RECEIVE)
                require(known, f"lane {lane.id} has the unknown kind {lane.kind}")
                require(lane.peer in group.members, f"the peer of lane {lane.id} is not in its group")
                kind = ChannelKind.PAIR
                members = (own, lane.peer) if lane.kind == ingest.LANE_KIND_SEND else (lane.peer, own)
                detail = members, lane.kind if lane.peer == own else None
        key = kind, group, backend, lane.tag, detail
        if key not in self._job.channels:
            channel = Channel(kind, group, backend, members, lane.tag, variant=str(detail))
            compare_after(channel, lane.base)
            self._job.channels[key] = channel
        return self._job.channels[key]
