"""Builds the snapshot of a job from its ranks' dumps, as if each had been waiting for a long time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from rankwatch.diagnosis.model.calls import MAIN
from rankwatch.diagnosis.model.coverage import Coverage, Source
from rankwatch.diagnosis.model.reconcile import compare_after
from rankwatch.diagnosis.model.snapshot import Channel, ChannelKind, Group, Job, Operation, Rank, State, Track
from rankwatch.offline.dumps.batches import steps_of
from rankwatch.offline.dumps.groups import GroupKey, GroupTable
from rankwatch.offline.dumps.loading import without_collection
from rankwatch.offline.dumps.positions import ROOTED_SLACK, has_whole_history, position_in, statuses_by_group
from rankwatch.offline.dumps.records import Dump, Entry, signature_of

# Times are seconds before the newest entry. They only order things, so hosts' clocks may differ.
NOW = 1e6

_TICK = 1e-6


def build_job(dumps: Mapping[int, Dump], unreadable_ranks: Iterable[int]) -> Job:
    with without_collection():
        return _Builder(dumps, unreadable_ranks).job


class _Builder:
    def __init__(self, dumps: Mapping[int, Dump], unreadable_ranks: Iterable[int]) -> None:
        self._dumps = dumps
        self._table = GroupTable(dumps.values())
        highest = max([*dumps, *unreadable_ranks, self._table.highest_member()])
        self.job = Job(highest + 1, stall_after=1.0, coverage=Coverage(Source.DUMPS, order=False))
        self._newest_ns = max((d.entries[-1].created_ns for d in dumps.values() if d.entries), default=0)
        self._users: dict[GroupKey, set[int]] = defaultdict(set)
        self._with_messages: set[GroupKey] = set()
        for dump in dumps.values():
            self.job.ranks[dump.rank] = Rank(dump.rank, heard_until=NOW, polled_at=NOW)
            for entry in dump.entries:
                key = self._table.key(dump, entry.group)
                self._users[key].add(dump.rank)
                if entry.is_message:
                    self._with_messages.add(key)
        self._places: dict[Group, set[int]] = {}
        self._groups: dict[GroupKey, Group] = {}
        self._mixed: set[Group] = set()
        last_operations = [self._add_rank(dump) for dump in dumps.values()]
        self._place_the_others()
        for operation in filter(None, last_operations):
            _reopen_if_failed(operation)
        self._settle_channels()

    def _add_rank(self, dump: Dump) -> Operation | None:
        rank, at, operation = self.job.ranks[dump.rank], -NOW, None
        recorded = {entry.record for entry in dump.entries}
        if any(entry.backend == "gloo" and entry.op_id != entry.sequence for entry in dump.entries):
            rank.blind_spots.append("its dump leaves out Gloo's sends and receives")
        for index, step in enumerate(steps_of(dump)):
            at = max(at + _TICK, (step[0].created_ns - self._newest_ns) / 1e9)
            # A dump may leave out what has finished.
            if step[0].finished or (index and step[0].record - 1 not in recorded):
                rank.overtaken_before[MAIN] = at - _TICK / 2
            batch = [op for entry in step if (op := self._add_operation(dump, rank, entry, at))]
            for operation in batch:
                operation.batch = batch[0] if len(batch) > 1 else None
        return operation

    def _add_operation(self, dump: Dump, rank: Rank, entry: Entry, at: float) -> Operation | None:
        group = self._group(dump, entry)
        if rank.number not in self._places[group]:
            return None
        kind, members = ChannelKind.COLLECTIVE, group.members
        if entry.is_message:
            if entry.peer is None or entry.peer >= len(members) or members[entry.peer] == rank.number:
                return None
            kind, pair = ChannelKind.PAIR, (rank.number, members[entry.peer])
            members = pair if entry.name == "send" else pair[::-1]
        key = group, entry.backend, members if entry.is_message else None
        if key not in self.job.channels:
            self.job.channels[key] = Channel(kind, group, entry.backend, members)
        channel = self.job.channels[key]
        track = channel.tracks.get(rank.number) or _add_track(rank, channel)
        sequence = (entry.ordinal or track.started + 1) if entry.is_message else entry.sequence
        operation = Operation(track, sequence, signature_of(entry), at, taken=True)
        operation.backend_sequence = entry.message_sequence if entry.is_message else entry.sequence
        track.recent[sequence], track.started = operation, max(track.started, sequence)
        if entry.finished:
            operation.state, track.finished = State.FINISHED, max(track.finished, sequence)
        else:
            track.pending[sequence] = operation
        return operation

    def _group(self, dump: Dump, entry: Entry) -> Group:
        key = self._table.key(dump, entry.group)
        if key not in self._groups:
            description, members = self._table.configs.get(key, (entry.description, ()))
            if not members:  # Gloo records none
                everyone = entry.description == "default_pg"
                members = tuple(range(self.job.world_size) if everyone else sorted(self._users[key]))
            group = self._groups[key] = Group(entry.group, description, members, entry.timeout or None)
            self.job.groups[key if entry.group in self.job.groups else entry.group] = group
            self._places[group] = set(members)
            if key in self._with_messages:
                self._mixed.add(group)
        return self._groups[key]

    def _place_the_others(self) -> None:
        """Members with no collective of a group among their entries, and the ends that entries leave out."""
        statuses = {number: statuses_by_group(dump) for number, dump in self._dumps.items()}
        for channel in self.job.channels.values():
            if channel.kind is not ChannelKind.COLLECTIVE or channel.group is None:
                continue
            name, known = channel.group.name, list(channel.tracks.values())
            done = max(min(track.pending, default=track.started + 1) - 1 for track in known)
            plausible = range(max(done - ROOTED_SLACK, 0), max(track.started for track in known) + 1)
            for number in (number for number in channel.members if number in self._dumps):
                dump, track = self._dumps[number], channel.tracks.get(number)
                if track is None:
                    track = _add_track(self.job.ranks[number], channel)
                    status, mixed = statuses[number].get(name), channel.group in self._mixed
                    told = [entry.sequence for entry in dump.entries if mixed and entry.group == name]
                    position = max(told) if told else position_in(dump, status, plausible, mixed)
                    track.started, track.position_unknown = position or 0, position is None
                track.finished = max(track.finished, min(track.pending, default=track.started + 1) - 1)

    def _settle_channels(self) -> None:
        for channel in self.job.channels.values():
            tracks = channel.tracks.values()
            # NCCL numbers messages by group, so they can be paired only by counting from the very first.
            if channel.kind is ChannelKind.PAIR:
                dumps = (self._dumps[member] for member in channel.members if member in self._dumps)
                is_whole = all(map(has_whole_history, dumps))
                for track in tracks:
                    track.counted = is_whole
            channel.finished = max(track.finished for track in tracks)
            compare_after(channel, max(min(min(track.recent) for track in tracks if track.recent) - 1, 0))


def _add_track(rank: Rank, channel: Channel) -> Track:
    track = channel.tracks[rank.number] = Track(rank, channel)
    rank.tracks.append(track)
    return track


def _reopen_if_failed(last: Operation) -> None:
    """An entry also retires when it fails, as a rank's last did if a member never started it."""
    track, signature = last.track, last.signature
    if (
        last.state is State.FINISHED
        and signature
        and signature.needs_everyone
        and last.channel.kind is ChannelKind.COLLECTIVE
    ):
        others = (other for other in last.channel.tracks.values() if not other.position_unknown)
        if any(other.started == last.sequence - 1 for other in others):
            last.state, track.pending[last.sequence], track.finished = State.PENDING, last, last.sequence - 1
