"""Compares what all ranks have got through and then forgets it, so that checks look only at the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

from rankwatch.daemon.model import agreement
from rankwatch.daemon.model.snapshot import (
    NEVER,
    Channel,
    ChannelKind,
    Divergence,
    Job,
    Operation,
    Signature,
    Track,
)

# How long a job's other relays get to start, or to find a restarted sidecar.
GATHERING_SECONDS = 2.0
# Agreed operations kept for each track, to show what led up to a fault.
KEPT_OPERATIONS = 64
MAX_DIVERGENCES = 8
# A job that runs this many collectives in step after a mismatch is checked for new faults again.
BACK_IN_STEP = 100
# Long enough for any check to have reported a mismatch or a failure.
_REPORTED_SECONDS = 3.0


def is_gathering(job: Job, now: float) -> bool:
    if now - job.first_heard_at >= GATHERING_SECONDS:
        return False
    heard = {number for number, rank in job.ranks.items() if rank.heard_until > NEVER}
    return not heard.issuperset(job.expected or range(job.world_size))


def reconcile(job: Job, now: float) -> None:
    if is_gathering(job, now):
        return
    align(job)
    for channel in job.channels.values():
        if channel.aligned:
            _compare(job, channel, now)
    for rank in job.ranks.values():
        if rank.recovered and rank.failed and now - (rank.failed.ended_at or now) > _REPORTED_SECONDS:
            rank.failed, rank.recovered = None, False
        for track in rank.tracks:
            forget_old(track)


def align(job: Job) -> None:
    any_source = {
        (channel.group, channel.backend, receiver)
        for channel in job.channels.values()
        if channel.kind is ChannelKind.ANY_SOURCE
        for receiver in channel.tracks
    }
    for channel in job.channels.values():
        # A receive from any source takes messages without counting them against their sender.
        uncounted = (
            channel.kind is ChannelKind.PAIR
            and (channel.group, channel.backend, channel.members[-1]) in any_source
        )
        channel.aligned = not uncounted and _is_aligned(channel)


def forget_old(track: Track) -> None:
    recent, channel = track.recent, track.channel
    if len(recent) <= 2 * KEPT_OPERATIONS and not track.blocks:
        return
    agreed = channel.agreed if channel.aligned and track.rank.watched else track.started
    agreed = agreed if channel.confirmed is None else min(agreed, channel.confirmed)
    oldest, newest = agreed - KEPT_OPERATIONS, track.started - agreement.MAX_COMPARED
    # What led up to the first disagreement stays, however far the ranks run on.
    track.blocks = tuple(
        each
        for each in track.blocks
        if each.last > oldest and (each.first <= agreed + 1 or each.last > newest)
    )
    if next(iter(recent), oldest) <= oldest - KEPT_OPERATIONS or len(recent) >= 1.25 * agreement.MAX_COMPARED:
        track.recent = {
            sequence: operation
            for sequence, operation in recent.items()
            if sequence > oldest and (sequence <= agreed + 1 or sequence > newest)
        }


def _is_aligned(channel: Channel) -> bool:
    tracks = channel.tracks.values()
    if channel.kind is ChannelKind.ANY_SOURCE or not all(track.counted for track in tracks):
        return False
    if all(track.base_is_exact for track in tracks):
        return True
    return len(tracks) == len(channel.members) and len({track.base for track in tracks}) == 1


def _compare(job: Job, channel: Channel, now: float) -> None:
    tracks = agreement.watched_tracks(channel)
    settled = sorted(map(agreement.settled, tracks))
    if not settled or settled[-1] <= channel.agreed:
        return
    everyone_has_a_track = len(tracks) == len(channel.members) or len(tracks) == sum(
        1 for member in set(channel.members) if job.watched(member)
    )
    reached_by_all = settled[0] if everyone_has_a_track else channel.agreed
    if len(tracks) == 1:
        channel.agreed = max(channel.agreed, reached_by_all)
        return
    since, channel.disagreed_since = channel.disagreed_since, None
    if (
        since is not None
        and now - since > _REPORTED_SECONDS
        and _is_back_in_step(channel, tracks, reached_by_all)
    ):
        channel.agreed, since = reached_by_all, None
    if _are_all_alike(job, channel, tracks, reached_by_all):
        channel.agreed = reached_by_all
    for sequence in agreement.sequences_to_compare(job, channel, settled[-2]):
        ready = (
            tracks if sequence <= reached_by_all else [t for t in tracks if agreement.settled(t) >= sequence]
        )
        operations = agreement.known_operations(ready, sequence)
        if agreement.disagree(channel, operations):
            channel.disagreed_since, channel.disagreed_at = now if since is None else since, sequence
            return
        if sequence <= reached_by_all:
            channel.agreed = sequence
            moves_data = channel.kind is ChannelKind.COLLECTIVE and not channel.is_setup
            if moves_data and len(operations) == len(tracks):
                _note_divergences(channel, operations)


def _are_all_alike(job: Job, channel: Channel, tracks: list[Track], last: int) -> bool:
    """The usual case, a whole block at once: the same calls, from the same places, in the same steps."""
    sequences = range(channel.agreed + 1, last + 1)
    unusual = channel.kind is not ChannelKind.COLLECTIVE or channel.step_offsets or job.compare_limit
    if unusual or not 1 < len(sequences) <= 2 * agreement.MAX_COMPARED:
        return False
    columns = (_calls(track, sequences) for track in tracks)
    try:
        first = next(columns)
        return all(first[0]) and all(column == first for column in columns)
    except (KeyError, AttributeError):  # an operation or its signature is not known
        return False


def _calls(track: Track, sequences: range) -> tuple[list[int | None], list[int]]:
    """The likeness and the step of each."""
    signatures: list[Signature | None] = []
    steps: list[int] = []

    def add_singles(until: int) -> None:
        operations = list(map(track.recent.__getitem__, range(sequences.start + len(steps), until)))
        signatures.extend(map(attrgetter("signature"), operations))
        steps.extend(map(attrgetter("step"), operations))

    for block in track.blocks:
        if block.last >= sequences.start and block.first < sequences.stop:
            add_singles(block.first)
            part = slice(max(sequences.start - block.first, 0), sequences.stop - block.first)
            signatures += block.signatures[part]
            steps += block.steps[part]
    add_singles(sequences.stop)
    return list(map(attrgetter("likeness"), signatures)), steps


def _is_back_in_step(channel: Channel, tracks: list[Track], last: int) -> bool:
    return last - BACK_IN_STEP > channel.agreed and not any(
        agreement.disagree(channel, agreement.known_operations(tracks, sequence))
        for sequence in range(last - BACK_IN_STEP + 1, last + 1)
    )


def _note_divergences(channel: Channel, operations: list[Operation]) -> None:
    first = operations[0]
    step, signature = first.step, first.signature
    assert signature is not None
    same_step = same_site = True
    for operation in operations:
        other = operation.signature
        assert other is not None
        same_step = same_step and operation.step == step
        same_site = same_site and other.call_site == signature.call_site and other.caller == signature.caller
    if not same_step or channel.step_offsets:
        offsets = () if same_step else tuple(operation.step - step for operation in operations)
        if offsets != channel.step_offsets:
            # Ranks that catch up again, as pipeline stages do, have not parted.
            if same_step:
                channel.divergences = [
                    divergence for divergence in channel.divergences if divergence.kind != "step"
                ]
            elif not channel.step_offsets:
                _add_divergence(channel, "step", operations, lambda op: str(op.step))
            channel.step_offsets = offsets
    # Barriers and rooted collectives are often, and rightly, called from a branch on the rank.
    if not same_site and not signature.is_rooted and not signature.op.endswith("barrier"):
        _add_divergence(channel, "call_site", operations, _place)


def _place(operation: Operation) -> str:
    signature = operation.signature
    if signature is None or not signature.call_site:
        return "torch's own code"
    return f"{signature.call_site} (from {signature.caller})" if signature.caller else signature.call_site


def _add_divergence(
    channel: Channel, kind: str, operations: list[Operation], value_of: Callable[[Operation], str]
) -> None:
    if kind == "call_site" and len(channel.divergences) >= MAX_DIVERGENCES:
        return
    ranks = defaultdict(list)
    for operation in operations:
        ranks[value_of(operation)].append(operation.rank)
    if len(ranks) > 1 and all(set(ranks) != set(known.ranks_by_value) for known in channel.divergences):
        by_value = {value: tuple(sorted(numbers)) for value, numbers in ranks.items()}
        channel.divergences.append(Divergence(kind, operations[0].sequence, by_value))
