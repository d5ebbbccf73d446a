"""The metrics of ranks and their groups."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict

from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.serve import status
from rankwatch.daemon.serve.metrics.families import Samples
from rankwatch.daemon.sources.live import Feed
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.diagnosis.model.snapshot import ChannelKind, Track

MAX_GROUPS_PER_RANK = 64
MAX_BANDWIDTHS_PER_LED_JOB = 1_024


def sample_ranks(samples: Samples, run: HostRun, now: float) -> None:
    for _, feed in sorted(run.feeds.items()):
        _sample_process(samples, run.label, feed)
        _sample_lanes(samples, run.label, feed, now)
        _sample_checkpoints(samples, run.label, feed, now)
    for group, op, algorithm, bus in run.attribution.bandwidth.rates():
        if (run.label, group.name, group.description) in samples.values["group_size"]:
            samples.put("algorithm_bandwidth_bytes_per_second", algorithm, run.label, group.name, op)
            samples.put("bus_bandwidth_bytes_per_second", bus, run.label, group.name, op)


def sample_led_job(samples: Samples, led: LedJob, job: str) -> None:
    samples.put("lead_watched_ranks", led.watched_ranks, job)
    # A group within one host is that host's to export.
    spanning = {channel.group for channel in led.comparisons}
    rates = (each for each in led.attribution.bandwidth.rates() if each[0] in spanning)
    for group, op, algorithm, bus in itertools.islice(rates, MAX_BANDWIDTHS_PER_LED_JOB):
        samples.put("algorithm_bandwidth_bytes_per_second", algorithm, job, group.name, op)
        samples.put("bus_bandwidth_bytes_per_second", bus, job, group.name, op)


def _sample_checkpoints(samples: Samples, job: str, feed: Feed, now: float) -> None:
    rank, totals = str(feed.rank.number), feed.totals
    for (operation, phase), seconds in totals.checkpoint_seconds.items():
        samples.put("checkpoint_phase_seconds_total", seconds, job, rank, operation, phase)
        samples.put("checkpoint_bytes_total", totals.checkpoint_bytes[operation], job, rank, operation)
        samples.put("checkpoint_failures_total", totals.checkpoint_failures[operation], job, rank, operation)
    if totals.last_save_at is not None:
        finished_at = round(time.time() - (now - totals.last_save_at), 1)
        samples.put("checkpoint_last_save_timestamp_seconds", finished_at, job, rank)


def _sample_process(samples: Samples, job: str, feed: Feed) -> None:
    rank, totals, where = str(feed.rank.number), feed.totals, feed.rank.placement
    backends = ",".join(
        sorted({track.channel.backend for track in feed.rank.tracks if not track.channel.is_setup})[:4]
    )
    samples.put(
        "rank_info",
        1,
        job,
        rank,
        where.host,
        where.device,
        backends,
        where.gpu_uuid,
        where.gpu_name,
        where.pod,
    )
    samples.put("rank_steps", feed.rank.steps, job, rank)
    samples.put("dropped_events_total", totals.dropped_events, job, rank)
    if totals.cpu_seconds is not None and totals.resident_bytes is not None:
        samples.put("rank_cpu_seconds_total", totals.cpu_seconds, job, rank)
        samples.put("rank_resident_memory_bytes", totals.resident_bytes, job, rank)
    for code, number in totals.failures.items():
        samples.put("failures_total", number, job, rank, code.label)
    for event, number in totals.hardware_events.items():
        samples.put("hardware_events_total", number, job, rank, event)


def _sample_lanes(samples: Samples, job: str, feed: Feed, now: float) -> None:
    rank = str(feed.rank.number)
    tracks: defaultdict[tuple[str, str], list[Track]] = defaultdict(list)
    for track, by_op in feed.totals.operations.items():
        group = track.channel.group
        if group is None or track.channel.is_setup or track.closed_at is not None:
            continue
        key = group.name, track.channel.backend
        if key not in tracks and len(tracks) >= MAX_GROUPS_PER_RANK:
            continue
        tracks[key].append(track)
        samples.put(
            "group_size",
            group.joint.size if group.joint else len(group.members),
            job,
            group.name,
            group.description,
        )
        if track.channel.kind is ChannelKind.COLLECTIVE and not (group.joint and track.channel.variant):
            samples.put("last_started_sequence", track.reached, job, *key, rank)
            samples.put("last_finished_sequence", track.finished, job, *key, rank)
            if track.channel.aligned and track.rank.watched:
                furthest = max(other.reached for other in track.channel.tracks.values())
                samples.put("sequence_lag", furthest - track.reached, job, *key, rank)
        for op, totals in by_op.items():
            samples.add("collectives_total", totals.started, job, group.name, rank, op)
            samples.add("collective_bytes_total", totals.bytes, job, group.name, rank, op)
            for timing, durations in totals.durations.items():
                samples.durations[job, group.name, op, timing].append(durations)
    for key, own in tracks.items():
        samples.put("oldest_pending_seconds", status.oldest_pending_seconds(own, now), job, *key, rank)
