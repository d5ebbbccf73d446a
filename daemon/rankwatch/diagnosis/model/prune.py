"""Forgets destroyed groups, so that a job which keeps making new ones costs no more as it goes."""

from __future__ import annotations

from rankwatch.diagnosis.model.snapshot import Channel, Job

# A member that lags may still wait in a group that the others have destroyed.
KEPT_CLOSED_GROUPS = 32
# Long enough for the checks, and a lead, to have compared its last operations.
KEPT_SECONDS = 5.0


def prune(job: Job, now: float) -> set[Channel]:
    """Returns the channels that are gone."""
    older = list(job.closed_groups.items())[:-KEPT_CLOSED_GROUPS]
    groups = {group for group, closed_at in older if now - closed_at > KEPT_SECONDS}
    if groups:
        groups -= {each.group for each in job.channels.values() if each.group in groups and _is_needed(each)}
    if not groups:
        return set()
    for group in groups:
        del job.closed_groups[group]
    job.groups = {key: group for key, group in job.groups.items() if group not in groups}
    channels = {channel for channel in job.channels.values() if channel.group in groups}
    remove_channels(job, channels)
    return channels


def remove_channels(job: Job, channels: set[Channel]) -> None:
    job.channels = {key: channel for key, channel in job.channels.items() if channel not in channels}
    tracks = [track for channel in channels for track in channel.tracks.values()]
    for rank in {track.rank for track in tracks}:
        rank.tracks = [track for track in rank.tracks if track.channel not in channels]
    for track in tracks:  # which their streams' lanes still name
        track.recent, track.blocks = {}, ()
        track.channel.tracks.clear()
        track.channel.histories.clear()


def _is_needed(channel: Channel) -> bool:
    in_use = any(track.closed_at is None or track.pending for track in channel.tracks.values())
    return in_use or channel.disagreed_since is not None
