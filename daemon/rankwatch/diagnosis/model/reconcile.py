"""Compares what all ranks have got through, so that checks look only at the rest."""

from __future__ import annotations

from operator import attrgetter

from rankwatch.diagnosis.model import agreement
from rankwatch.diagnosis.model.calls import Signature
from rankwatch.diagnosis.model.departures import SETTLING_SECONDS
from rankwatch.diagnosis.model.divergences import note_divergences
from rankwatch.diagnosis.model.history import remember
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Job, Track

# How long a job's other relays get to start, or to find a restarted sidecar.
GATHERING_SECONDS = 2.0
# Agreed operations kept for each track, to show what led up to a fault.
KEPT_OPERATIONS = 64
# A job that runs this many collectives in step after a mismatch is checked for new faults again.
BACK_IN_STEP = 100
# Long enough for any check to have reported a mismatch or a failure.
_REPORTED_SECONDS = SETTLING_SECONDS + 2


def is_gathering(job: Job, now: float) -> bool:
    if now - job.first_heard_at >= GATHERING_SECONDS:
        return False
    heard = {number for number, rank in job.ranks.items() if rank.heard_until > NEVER}
    return not heard.issuperset(job.expected or range(job.world_size))


def reconcile(job: Job, now: float) -> None:
    """Every source's snapshot takes this pass before the checks. Only this module writes `Channel.agreed`."""
    if is_gathering(job, now):
        return
    align(job)
    for channel in job.channels.values():
        if channel.aligned and any(track.started > channel.agreed for track in channel.tracks.values()):
            _compare(job, channel, now)


def compare_after(channel: Channel, sequence: int) -> None:
    """For a source that holds the operations from the next one on, and cannot speak for those before."""
    channel.agreed = sequence
    if channel.disagreed_at != sequence + 1:
        channel.disagreed_since = None


def add_track(track: Track) -> None:
    """What the others agreed on without its rank is compared again."""
    channel = track.channel
    if channel.disagreed_since is None:
        channel.agreed = min(channel.agreed, track.base)
    channel.tracks[track.rank.number] = track
    channel.histories.pop(track.rank.number, None)
    track.rank.tracks.append(track)


def trim(job: Job, now: float) -> None:
    """For a snapshot that keeps growing: forgets what has been compared or reported."""
    for rank in () if is_gathering(job, now) else job.ranks.values():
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
    remember(track, oldest + 1)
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
        1 for member in set(channel.examined) if job.watched(member)
    )
    reached_by_all = settled[0] if everyone_has_a_track else channel.agreed
    if len(tracks) == 1:
        channel.agreed = max(channel.agreed, reached_by_all)
        return
    _compare_in_order(job, channel, tracks, reached_by_all, settled[-2], now)


def _compare_in_order(
    job: Job, channel: Channel, tracks: list[Track], reached_by_all: int, reached_by_two: int, now: float
) -> None:
    since, channel.disagreed_since = channel.disagreed_since, None
    if (
        since is not None
        and not job.compare_limit
        and now - since > _REPORTED_SECONDS + 2 * job.vote_lag  # the lead hears of it, then awaits votes
        and _is_back_in_step(channel, tracks, reached_by_all)
    ):
        channel.agreed, since = reached_by_all, None
    if _are_all_alike(job, channel, tracks, reached_by_all):
        channel.agreed = reached_by_all
    for sequence in agreement.sequences_to_compare(job, channel, reached_by_two):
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
            if moves_data and not job.compare_limit and len(operations) == len(tracks):
                note_divergences(channel, operations)


def _are_all_alike(job: Job, channel: Channel, tracks: list[Track], last: int) -> bool:
    """The usual case, a whole block at once: the same calls, in the same steps."""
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
