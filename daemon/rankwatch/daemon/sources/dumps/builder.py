"""Builds the snapshot of a job from its ranks' dumps, as if each had been waiting for a long time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from rankwatch.daemon.model.reconcile import compare_after
from rankwatch.daemon.model.snapshot import (
    MAIN,
    Channel,
    ChannelKind,
    Group,
    Job,
    Operation,
    Rank,
    Signature,
    State,
    Track,
)
from rankwatch.daemon.sources.dumps.batches import steps_of
from rankwatch.daemon.sources.dumps.positions import has_whole_history, position_in, statuses_by_group
from rankwatch.daemon.sources.dumps.records import Dump, Entry

# Times are seconds before the newest entry. They only order things, so hosts' clocks may differ.
NOW = 1e6

_TICK = 1e-6
# A member can be this many rooted collectives behind what its peers have finished.
_ROOTED_SLACK = 8
_OPS = (
    ("barrier", "barrier"),
    ("reduce_?scatter", "reduce_scatter"),
    ("all_?reduce", "all_reduce"),
    ("all_?gather", "all_gather"),
    ("all_?to_?all", "all_to_all"),
    ("broadcast", "broadcast"),
    ("^_?reduce", "reduce"),
    ("^gather", "gather"),
)


def build_job(dumps: Mapping[int, Dump], unreadable_ranks: Iterable[int]) -> Job:
    return _Builder(dumps, unreadable_ranks).job


class _Builder:
    def __init__(self, dumps: Mapping[int, Dump], unreadable_ranks: Iterable[int]) -> None:
        self._dumps = dumps
        self._configs = {
            name: config for d in dumps.values() for name, config in d.groups.items() if config[1]
        }
        highest = max([*dumps, *unreadable_ranks, *(max(members) for _, members in self._configs.values())])
        self.job = Job(highest + 1, stall_after=1.0)
        self._newest_ns = max((d.entries[-1].created_ns for d in dumps.values() if d.entries), default=0)
        self._users: dict[str, set[int]] = defaultdict(set)
        self._with_messages: set[str] = set()
        for dump in dumps.values():
            self.job.ranks[dump.rank] = Rank(dump.rank, heard_until=NOW, polled_at=NOW)
            for entry in dump.entries:
                self._users[entry.group].add(dump.rank)
                if entry.is_message:
                    self._with_messages.add(entry.group)
        self._places: dict[Group, set[int]] = {}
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
        group = self._group(entry)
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
        sequence = track.started + 1 if entry.is_message else entry.sequence
        operation = Operation(track, sequence, _signature(entry), at, taken=True)
        operation.backend_sequence = entry.message_sequence if entry.is_message else entry.sequence
        track.recent[sequence], track.started = operation, max(track.started, sequence)
        if entry.finished:
            operation.state, track.finished = State.FINISHED, max(track.finished, sequence)
        else:
            track.pending[sequence] = operation
        return operation

    def _group(self, entry: Entry) -> Group:
        if entry.group not in self.job.groups:
            description, members = self._configs.get(entry.group, (entry.description, ()))
            if not members:  # Gloo records none
                everyone = entry.description == "default_pg"
                members = tuple(range(self.job.world_size) if everyone else sorted(self._users[entry.group]))
            group = self.job.groups[entry.group] = Group(
                entry.group, description, members, entry.timeout or None
            )
            self._places[group] = set(members)
        return self.job.groups[entry.group]

    def _place_the_others(self) -> None:
        """Members with no collective of a group among their entries, and the ends that entries leave out."""
        statuses = {number: statuses_by_group(dump) for number, dump in self._dumps.items()}
        for channel in self.job.channels.values():
            if channel.kind is not ChannelKind.COLLECTIVE or channel.group is None:
                continue
            name, known = channel.group.name, list(channel.tracks.values())
            done = max(min(track.pending, default=track.started + 1) - 1 for track in known)
            plausible = range(max(done - _ROOTED_SLACK, 0), max(track.started for track in known) + 1)
            for number in (number for number in channel.members if number in self._dumps):
                dump, track = self._dumps[number], channel.tracks.get(number)
                told = (
                    [e.sequence for e in dump.entries if e.group == name]
                    if name in self._with_messages
                    else []
                )
                if track is None:
                    track = _add_track(self.job.ranks[number], channel)
                    status, mixed = statuses[number].get(name), name in self._with_messages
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


def _signature(entry: Entry) -> Signature:
    op = next((op for pattern, op in _OPS if re.search(pattern, entry.name.lower())), entry.name)
    # What a root passes to gather and scatter is not what the others do.
    elements = {"all_gather": entry.elements_out, "gather": 0, "scatter": 0, "barrier": 0, "coalesced": 0}
    call_site, caller = (*entry.sites, "", "")[:2]
    return Signature(
        op,
        dtype="" if op in ("barrier", "gather", "scatter") else entry.dtype,
        elements=elements.get(op, entry.elements_in),
        thread="" if entry.thread in ("python", "python3", "pt_main_thread") else entry.thread,
        call_site=call_site,
        caller=caller,
    )
