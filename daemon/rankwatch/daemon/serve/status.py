"""Describes runs and the sidecar itself in the messages of query.proto."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rankwatch.daemon.cluster.member.reporter import Reporter
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.live import Feed
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.diagnosis.model.joint_view import joint_of
from rankwatch.diagnosis.model.snapshot import NEVER, Channel, ChannelKind, Checkpoint, Track
from rankwatch.history.clock import Now
from rankwatch.history.incidents.evidence import placement_of
from rankwatch.history.owners import Caller
from rankwatch.present.text import count, name_ranks
from rankwatch.present.wording.phrases import group_label
from rankwatch.proto.release import RELEASE
from rankwatch.proto.v1 import query_pb2 as query

MAX_BLIND_SPOTS_SHOWN = 32

_WAITING_SECONDS = 1.0


def describe_sidecar(sidecar: Sidecar, caller: Caller) -> query.GetSidecarResponse:
    settings = sidecar.settings
    return query.GetSidecarResponse(
        version=RELEASE,
        host=sidecar.runs.host,
        pid=os.getpid(),
        socket=_path_text(settings.socket),
        http=sidecar.http_address,
        state_dir=_path_text(settings.state_dir),
        stall_after_seconds=settings.stall_after,
        store_problem=_path_text(sidecar.registry.sinks.problem),
        exits_when_idle=settings.exit_when_idle is not None,
        peer_address=sidecar.peer_address,
        refusals=sidecar.health.latest_refusals,
        own_jobs_only=not caller.sees_all,
    )


def describe_jobs(sidecar: Sidecar, launch: str, now: Now, caller: Caller) -> list[query.Job]:
    """A launch's jobs include the runs that later ones have replaced."""
    runs = (
        [run for run in sidecar.runs if run.launch == launch]
        if launch
        else list(filter(_is_whole, sidecar.runs.current()))
    )
    incidents = sidecar.registry.open_incidents()
    return [
        query.Job(
            name=run.name,
            owner=run.owner,
            run=run.incident_key,
            lead=reporter.lead if reporter else "",
            watched_ranks=_watched(run, reporter),
            state="running" if run.ended_at is None else "ended",
            world_size=run.job.world_size,
            **_pace(sidecar, run.incident_key, now.wall - (now.monotonic - run.started_at), run),
            stall_after_seconds=run.job.stall_after,
            ranks=[_rank(run, reporter, feed, now.monotonic) for _, feed in sorted(run.feeds.items())],
            groups=map(_group, collective_channels(run)),
            blind_spots=list(_blind_spots(run, reporter))[:MAX_BLIND_SPOTS_SHOWN],
            open_incidents=[
                incident.id for incident in incidents if incident.run in (run.id, run.incident_key)
            ],
        )
        for run, reporter in ((run, sidecar.reporter_of(run)) for run in runs if caller.may_read(run))
    ] + ([] if launch else _jobs_led_from_afar(sidecar, now, caller))


def _is_whole(run: HostRun) -> bool:
    """After a restart, a job is shown once a relay has told its story again."""
    return not run.is_resumed or any(rank.heard_until > NEVER for rank in run.job.ranks.values())


def _jobs_led_from_afar(sidecar: Sidecar, now: Now, caller: Caller) -> list[query.Job]:
    local, incidents = {run.incident_key for run in sidecar.runs}, sidecar.registry.open_incidents()
    return [
        query.Job(
            name=lead.led.name,
            owner=lead.led.owner,
            run=key,
            state="running" if lead.ended_at is None else "ended",
            world_size=lead.led.job.world_size,
            **_pace(sidecar, key, now.wall - (now.monotonic - lead.led.job.first_heard_at)),
            stall_after_seconds=lead.led.job.stall_after,
            open_incidents=[incident.id for incident in incidents if incident.run == key],
            lead=lead.led.lead,
            watched_ranks=lead.led.watched_ranks,
        )
        for key, lead in sidecar.leadership.leads.items()
        if key not in local and caller.may_read(lead.led)
    ]


def _pace(sidecar: Sidecar, key: str, started_at: float, run: HostRun | None = None) -> dict[str, Any]:
    """The fields of a Job that come from its attempt."""
    attempt = sidecar.registry.attempts.get(key)
    if attempt is None:
        return {"started_at": started_at}
    has_moved_data = _has_moved_data(run) if run else attempt.split.training > 0
    return {
        "started_at": attempt.started_at,
        "steps": attempt.steps,
        "step_seconds": attempt.recent_step_seconds,
        "last_progress_at": attempt.last_progress_at,
        "outcome": attempt.state,
        "expecting": attempt.expecting,
        "suspended": attempt.suspended,
        "pause": attempt.pause if attempt.HasField("pause") else None,
        "serving": attempt.serving,
        "crash": attempt.crash,
        "starting": attempt.state == "running" and not (attempt.steps or has_moved_data),
        "ended_at": 0 if attempt.state == "running" else attempt.until,
    }


def _has_moved_data(run: HostRun) -> bool:
    """Ranks wait in a barrier while one of them prepares the data."""
    return any(
        op != "barrier"
        for feed in run.feeds.values()
        for track, by_op in feed.totals.operations.items()
        if not track.channel.is_setup
        for op in by_op
    )


def _watched(run: HostRun, reporter: Reporter | None) -> int:
    from_lead = reporter.watched_ranks if reporter and not reporter.problem else 0
    return min(max(len(run.job.watched_ranks()), from_lead), run.job.world_size)


def waits_by_rank(run: HostRun, reporter: Reporter | None) -> dict[int, tuple[float, float]]:
    """Seconds waited and caused. Only a lead sees all of a job's groups."""
    if reporter and reporter.lead:
        return reporter.waits
    return {
        number: (waited, run.attribution.caused(number)) for number, waited in run.attribution.waited.items()
    }


def collective_channels(run: HostRun) -> list[Channel]:
    """Those of groups that some watched member has not destroyed."""
    return [
        channel
        for channel in run.job.channels.values()
        if channel.kind is ChannelKind.COLLECTIVE
        and not channel.is_setup
        and not (joint_of(channel) and channel.variant)  # a joint group's messages
        and any(t.closed_at is None for t in channel.tracks.values())
    ]


def oldest_pending_seconds(tracks: Iterable[Track], now: float) -> float:
    """Leaves out what may be over, and messages that nobody waits for yet."""
    ages = (
        track.rank.activity.running_seconds(operation.started_at, min(now, track.rank.heard_until))
        for track in tracks
        if track.rank.watched and track.rank.departure is None
        for operation in track.pending.values()
        if operation.waited_at is not None or not operation.end_hidden
    )
    return max(0.0, max(ages, default=0.0))


def _rank(run: HostRun, reporter: Reporter | None, feed: Feed, now: float) -> query.RankStatus:
    rank, waited = feed.rank, oldest_pending_seconds(feed.rank.tracks, now)
    waits = waits_by_rank(run, reporter)
    states = {
        "left": rank.departure is not None,
        "unwatched": not rank.watched,
        "silent": rank.heard_until < now - run.job.silent_after,
        "stopped": rank.stopped,
        "waiting": waited >= _WAITING_SECONDS,
    }
    return query.RankStatus(
        placement=placement_of(run.job, rank.number),
        state=next((state for state, holds in states.items() if holds), "running"),
        operations=min(sum(max(t.reached - t.base, 0) for t in rank.tracks if not t.channel.is_setup), 2**63),
        dropped_events=min(feed.totals.dropped_events, 2**63),
        oldest_pending_seconds=waited,
        steps=rank.steps,
        torch_version=feed.torch_version,
        tap=feed.tap,
        waited_seconds=waits.get(rank.number, (0, 0))[0],
        caused_wait_seconds=waits.get(rank.number, (0, 0))[1],
        checkpoint=_checkpoint(feed.totals.last_checkpoint),
    )


def _checkpoint(known: Checkpoint | None) -> query.Checkpoint | None:
    if known is None:
        return None
    return query.Checkpoint(
        operation=known.operation,
        phase=known.phase,
        planner=known.planner,
        planned_items=known.planned_items,
        planned_bytes=known.planned_bytes,
    )


def _group(channel: Channel) -> query.GroupStatus:
    assert channel.group is not None
    reached = [track.reached for track in channel.tracks.values()]
    return query.GroupStatus(
        name=channel.group.name,
        description=channel.group.description,
        backend=channel.backend,
        members=channel.members,
        timeout_seconds=channel.group.timeout or 0,
        lowest_sequence=min(reached),
        highest_sequence=max(reached),
        sequence_checked=channel.aligned,
    )


def _blind_spots(run: HostRun, reporter: Reporter | None) -> Iterator[str]:
    job = run.job
    if unwatched := job.world_size - _watched(run, reporter):
        yield f"{count(unwatched, 'rank')} of {job.world_size:,} not watched"
    if reporter and reporter.problem and not reporter.is_released:
        yield f"the lead cannot be reached ({reporter.problem})"
    yield from reporter.blind_spots if reporter else ()
    ranks_by_reason = defaultdict(list)
    for number, feed in run.feeds.items():
        lost = ["events were dropped"] if feed.totals.dropped_events else []
        for reason in [*feed.rank.blind_spots, *feed.rank.measurement_gaps, *lost]:
            ranks_by_reason[reason].append(number)
    yield from (f"{name_ranks(numbers)}: {reason}" for reason, numbers in ranks_by_reason.items())
    for channel in collective_channels(run):
        if joint_of(channel):
            yield (
                f"{group_label(channel)} has its own rendezvous, and is followed only to ranks that"
                " are judged here"
            )
        if not channel.aligned:
            yield f"{group_label(channel)} has no sequence check: it was in use before install()"
        if any(track.last_end_unobserved for track in channel.tracks.values()):
            yield f"the end of the last operation on {group_label(channel)} could not be observed"


def _path_text(path: object) -> str:
    """A path need not be UTF-8, and a protobuf string must be."""
    return str(path).encode(errors="replace").decode()
