"""The Prometheus metrics, read from the snapshots at scrape time. docs/metrics.md lists them."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rankwatch.daemon.cluster.lead.led_job import LedJob
from rankwatch.daemon.serve import status
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.live import Feed
from rankwatch.daemon.sources.runs import KEEP_ENDED_SECONDS, HostRun
from rankwatch.daemon.sources.totals import DURATION_BUCKETS, Durations
from rankwatch.daemon.sources.validation import Refusal
from rankwatch.diagnosis.checks.kinds import KINDS
from rankwatch.diagnosis.checks.patience import LEARNT_FACTOR
from rankwatch.diagnosis.close_reasons import CloseReason
from rankwatch.diagnosis.model.snapshot import ChannelKind, Track
from rankwatch.history.incidents.closing import was_closed_as
from rankwatch.history.incidents.evidence import placement_of
from rankwatch.history.job_report import stories, summary_of
from rankwatch.present.names import full_name
from rankwatch.proto.release import RELEASE
from rankwatch.proto.v1.attempt_pb2 import Attempt, TimeSplit
from rankwatch.proto.v1.query_pb2 import Incident
from rankwatch.proto.v1.step_split_pb2 import StepSplit

MAX_GROUPS_PER_RANK = 64
MAX_ENDED_RANKS = 128
MAX_CLOSED_INCIDENTS = 64
MAX_BANDWIDTHS_PER_LED_JOB = 1_024
MAX_CULPRITS_PER_INCIDENT = 64
MAX_PAUSES_PER_JOB = 16

# Less is a barrier or a broadcast of the start-up.
_TRAINING_SECONDS = 1.0
_WAITS = "absent", "stuck", "idle", "unreachable"
_NOT_FOR_GOOD = CloseReason.JOB_MOVED_ON, CloseReason.SILENCE_ENDED, CloseReason.LEAD_TOOK_OVER

_JOB = ("training_job",)
_RANK = ("training_job", "rank")
_TRACK = ("training_job", "group", "backend", "rank")
_OP = ("training_job", "group", "rank", "op")
_GROUP_OP = ("training_job", "group", "op")
_CHECKPOINT = ("training_job", "rank", "operation")
_STORY_FIELDS = "run", "job", "owner", "launch", "slurm_job", "state", "started_at", "until", "split"

# Name after `rankwatch_`: labels and help. Those that end in `_total` are counters.
FAMILIES: dict[str, tuple[tuple[str, ...], str]] = {
    "last_started_sequence": (_TRACK, "Sequence number of the last collective that the rank started."),
    "last_finished_sequence": (_TRACK, "Highest sequence number that the rank finished."),
    "sequence_lag": (_TRACK, "Collectives by which the rank is behind the furthest watched member."),
    "oldest_pending_seconds": (_TRACK, "Age of the rank's oldest unfinished operation, or 0."),
    "collectives_total": (_OP, "Collectives, sends and receives started."),
    "collective_bytes_total": (_OP, "Bytes in the operations started."),
    "failures_total": ((*_RANK, "code"), "Operations that ended with an error."),
    "waited_seconds_total": (_RANK, "Time that the rank waited for others to arrive."),
    "caused_wait_seconds_total": (_RANK, "Time by which the rank made the average other rank wait."),
    "algorithm_bandwidth_bytes_per_second": (_GROUP_OP, "Size over time, for recent operations."),
    "bus_bandwidth_bytes_per_second": (_GROUP_OP, "Algorithm bandwidth corrected for the number of ranks."),
    "checkpoint_phase_seconds_total": ((*_CHECKPOINT, "phase"), "Time spent in each phase of checkpoints."),
    "checkpoint_bytes_total": (_CHECKPOINT, "Bytes that the rank wrote or read."),
    "checkpoint_failures_total": (_CHECKPOINT, "Checkpoints in which the rank's planner or storage raised."),
    "checkpoint_last_save_timestamp_seconds": (_RANK, "When the rank's last successful save finished."),
    "dropped_events_total": (_RANK, "Events that were overwritten before the sidecar got them."),
    "hardware_events_total": ((*_RANK, "event"), "Events of the rank's GPUs, and of its host's ports."),
    "rank_info": (
        (*_RANK, "host", "device", "backend", "UUID", "gpu_name", "pod"),
        "Where the rank runs. Always 1.",
    ),
    "rank_steps": (_RANK, "Optimizer steps of the rank."),
    "rank_cpu_seconds_total": (_RANK, "CPU time of the trainer process."),
    "rank_resident_memory_bytes": (_RANK, "Resident memory of the trainer process."),
    "group_size": ((*_JOB, "group", "description"), "Members of the group."),
    "job_running": (_JOB, "1 while the job runs, 0 for five minutes after its end."),
    "job_expecting": (_JOB, "1 while the job is in an expected wait that is within its limit."),
    "job_suspended": (_JOB, "1 while all of the job's ranks are stopped or frozen."),
    "job_paused": (
        _JOB,
        "1 while training stands still for a rank's work, a known wait or a lack of requests.",
    ),
    "job_starting": (_JOB, "1 until the job has begun to train, or has hung."),
    "job_serving": (_JOB, "1 if the job is a server, which may wait for requests."),
    "job_pause_seconds": (
        (*_JOB, "name", "line"),
        "The latest attempt's longest pauses, by what a rank did.",
    ),
    "job_step_part_seconds": ((*_JOB, "part"), "A recent step's time, by what it went to."),
    "job_exposed_communication_seconds": (
        _GROUP_OP,
        "The time that a recent step stood still for operations.",
    ),
    "job_bound_by": ((*_JOB, "part"), "1 for what the job's recent steps are bound by."),
    "job_steps": (_JOB, "Optimizer steps of the job's latest attempt."),
    "job_step_seconds": (_JOB, "Time of a recent step, less checkpoints, pauses, expected waits and hangs."),
    "job_last_progress_timestamp_seconds": (
        _JOB,
        "When a rank last stepped, or started or ended an operation.",
    ),
    "job_outcome": ((*_JOB, "outcome"), "1 for the state of the job's latest attempt."),
    "job_attempts": (_JOB, "The job's attempts so far."),
    "job_time_seconds": ((*_JOB, "part"), "The wall time of all the job's attempts, by where it went."),
    "job_goodput_ratio": (_JOB, "The share of the job's wall time that is training."),
    "job_world_size": (_JOB, "Ranks in the job."),
    "job_watched_ranks": (_JOB, "Ranks that report to this sidecar."),
    "lead_watched_ranks": (_JOB, "Ranks on all hosts that this sidecar hears as the job's lead."),
    "open_incidents": ((*_JOB, "kind", "severity"), "Open incidents."),
    "open_incident_culprit": (
        (*_JOB, "kind", "severity", "rank", "host"),
        "Open incidents that blame the rank.",
    ),
    "closed_incident_culprit": (
        (*_JOB, "kind", "rank", "host"),
        "1 for five minutes after a critical incident that blamed the rank has closed.",
    ),
    "fault_culprit": (
        (*_JOB, "kind", "rank", "host"),
        "1 while a fault counts against the rank's host, and for five minutes after its incident has closed.",
    ),
    "incident_hardware_event": (
        (*_JOB, "kind", "host", "rank", "device", "event", "xid", "points_at"),
        "1 for each hardware event in an incident that is open, or closed in the last five minutes.",
    ),
    "incidents_total": (("kind",), "Incidents that opened as this kind, or became it."),
    "sidecar_info": (("version", "host"), "The sidecar's release and host. Always 1."),
    "sidecar_connected_ranks": ((), "Relays that are connected."),
    "sidecar_events_total": ((), "Events taken in."),
    "sidecar_peer_bytes_total": ((), "Bytes of summaries taken in as a lead."),
    "sidecar_refusals_total": (("reason",), "Streams ended for a bad message, limit, secret or release."),
    "sidecar_check_seconds_total": ((), "Time spent in the checks."),
    "sidecar_check_errors_total": ((), "Checks that ended in an internal error."),
    "sidecar_store_healthy": ((), "1 while incidents can be saved."),
    "sidecar_cpu_seconds_total": ((), "CPU time of the sidecar."),
    "sidecar_resident_memory_bytes": ((), "Resident memory of the sidecar."),
}

Labels = tuple[str, ...]


class _Samples:
    """Values by family and labels. Two groups can share a name, and a series must not appear twice."""

    def __init__(self) -> None:
        self.values: dict[str, defaultdict[Labels, float]] = {name: defaultdict(float) for name in FAMILIES}
        self.durations: defaultdict[Labels, list[Durations]] = defaultdict(list)

    def put(self, name: str, value: float, *labels: str) -> None:
        self.values[name][labels] = value

    def add(self, name: str, value: float, *labels: str) -> None:
        self.values[name][labels] += value


class SidecarCollector(Collector):
    def __init__(self, sidecar: Sidecar, clock: Callable[[], float]) -> None:
        self._sidecar = sidecar
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        samples, now = _Samples(), self._clock()
        runs, labels_by_run = _exported(self._sidecar), _job_labels(self._sidecar)
        for run in runs:
            _sample_job(samples, run)
        for run in _with_rank_series(runs):
            _sample_ranks(samples, run, now)
            for number, (waited, caused) in sorted(
                status.waits_by_rank(run, self._sidecar.reporter_of(run)).items()
            ):
                samples.put("waited_seconds_total", waited, run.label, str(number))
                samples.put("caused_wait_seconds_total", caused, run.label, str(number))
        for lead in self._sidecar.leadership.running():
            _sample_led_job(samples, lead.led, labels_by_run[lead.led.id])
        _sample_pace(samples, self._sidecar, labels_by_run)
        _sample_incidents(samples, self._sidecar, labels_by_run)
        _sample_sidecar(samples, self._sidecar)
        for name, (labels, text) in FAMILIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rankwatch_{name}", text, labels=labels)
            for values, value in samples.values[name].items():
                family.add_metric(values, value)
            yield family
        yield _histogram(samples)


def _exported(sidecar: Sidecar) -> list[HostRun]:
    """The series of a job that has ended give way to another owner's job of that name."""
    return list({run.label: run for run in sidecar.runs.current()}.values())


def _job_labels(sidecar: Sidecar) -> dict[str, str]:
    """By run. A job that is only led here is labelled by the same rule as those with ranks here."""
    labels = {key: run.label for run in sidecar.runs for key in (run.id, run.incident_key)}
    owners = {run.label: run.owner for run in sidecar.runs if run.ended_at is None}
    for led in (lead.led for lead in sidecar.leadership.running() if lead.led.id not in labels):
        is_first = owners.setdefault(led.name, led.owner) == led.owner
        labels[led.id] = led.name if is_first else full_name(led.name, led.owner)
    return labels


def _with_rank_series(runs: list[HostRun]) -> Iterator[HostRun]:
    """A scrape holds up the checks, so a burst of short jobs must not make it long."""
    yield from (run for run in runs if run.ended_at is None)
    ended, room = [run for run in runs if run.ended_at is not None], MAX_ENDED_RANKS
    for run in sorted(ended, key=lambda run: run.ended_at or 0, reverse=True):
        if room <= 0:
            return
        room -= len(run.feeds)
        yield run


def _sample_job(samples: _Samples, run: HostRun) -> None:
    samples.put("job_running", run.ended_at is None, run.label)
    samples.put("job_world_size", run.job.world_size, run.label)
    samples.put("job_watched_ranks", len(run.job.watched_ranks()), run.label)


def _sample_pace(samples: _Samples, sidecar: Sidecar, labels: dict[str, str]) -> None:
    attempts = sidecar.registry.attempts
    for run in _exported(sidecar):
        # From every host, so that an alert is held back even if the lead is not scraped.
        _sample_standstill(samples, attempts.get(run.incident_key) or Attempt(), run.label)
    oldest_first = sorted(_accounted_here(sidecar), key=lambda each: each.started_at)
    latest = {labels.get(each.run, each.job): each for each in oldest_first}
    names = {each.job for each in latest.values()}
    # Without their lists, which would take long to add up for a job with many attempts.
    brief = (
        Attempt(**{name: getattr(each, name) for name in _STORY_FIELDS})
        for each in attempts
        if each.job in names
    )
    story_of = {each.run: story for story in stories(brief) for each in story}
    for job, attempt in latest.items():
        story = story_of[attempt.run]
        report = summary_of(story)
        _sample_standstill(samples, attempt, job)
        _sample_step(samples, attempt.step_split, job)
        for pause in attempt.pauses[:MAX_PAUSES_PER_JOB]:
            samples.add("job_pause_seconds", pause.seconds, job, pause.errand.name, pause.errand.line)
        samples.put("job_steps", attempt.steps, job)
        if attempt.recent_step_seconds:
            samples.put("job_step_seconds", attempt.recent_step_seconds, job)
        if attempt.last_progress_at:
            samples.put("job_last_progress_timestamp_seconds", attempt.last_progress_at, job)
        samples.put("job_outcome", 1, job, attempt.state)
        samples.put("job_attempts", len(story), job)
        samples.put("job_goodput_ratio", report.goodput, job)
        for part in TimeSplit.DESCRIPTOR.fields_by_name:
            samples.put("job_time_seconds", getattr(report.split, part), job, part)


def _sample_standstill(samples: _Samples, attempt: Attempt, job: str) -> None:
    """The reasons for which a healthy job may not communicate."""
    pause, split = attempt.pause, attempt.split
    longest_learnt = max((each.seconds for each in attempt.learnt_waits), default=0.0)
    is_known = 0 < pause.seconds <= LEARNT_FACTOR * longest_learnt
    has_begun = attempt.steps or split.training >= _TRAINING_SECONDS or split.hangs
    samples.put("job_expecting", bool(attempt.expecting), job)
    samples.put("job_suspended", attempt.suspended, job)
    samples.put("job_paused", bool(pause.work) or is_known, job)
    samples.put("job_starting", attempt.state == "running" and not has_begun, job)
    samples.put("job_serving", attempt.serving, job)


def _sample_step(samples: _Samples, split: StepSplit, job: str) -> None:
    if not split.HasField("recent"):
        return
    recent = split.recent
    if recent.HasField("input_seconds"):
        samples.put("job_step_part_seconds", recent.input_seconds, job, "input")
    samples.put("job_step_part_seconds", recent.communication_seconds, job, "communication")
    samples.put("job_step_part_seconds", recent.rest_seconds, job, "rest")
    samples.put("job_bound_by", 1, job, recent.bound_by or "unknown")
    for each in recent.communication:
        samples.add("job_exposed_communication_seconds", each.seconds, job, each.group, each.op)


def _accounted_here(sidecar: Sidecar) -> Iterator[Attempt]:
    """One sidecar exports a job's figures: its lead, or without one that of rank 0."""
    keys = set(sidecar.leadership.leads)
    keys |= {run.incident_key for run in sidecar.runs.current() if 0 in run.feeds}
    return (
        attempt for key in keys if (attempt := sidecar.registry.attempts.get(key)) and not attempt.mirrored
    )


def _sample_ranks(samples: _Samples, run: HostRun, now: float) -> None:
    for _, feed in sorted(run.feeds.items()):
        _sample_process(samples, run.label, feed)
        _sample_lanes(samples, run.label, feed, now)
        _sample_checkpoints(samples, run.label, feed, now)
    for group, op, algorithm, bus in run.attribution.bandwidth.rates():
        if (run.label, group.name, group.description) in samples.values["group_size"]:
            samples.put("algorithm_bandwidth_bytes_per_second", algorithm, run.label, group.name, op)
            samples.put("bus_bandwidth_bytes_per_second", bus, run.label, group.name, op)


def _sample_led_job(samples: _Samples, led: LedJob, job: str) -> None:
    samples.put("lead_watched_ranks", led.watched_ranks, job)
    # A group within one host is that host's to export.
    spanning = {channel.group for channel in led.comparisons}
    rates = (each for each in led.attribution.bandwidth.rates() if each[0] in spanning)
    for group, op, algorithm, bus in itertools.islice(rates, MAX_BANDWIDTHS_PER_LED_JOB):
        samples.put("algorithm_bandwidth_bytes_per_second", algorithm, job, group.name, op)
        samples.put("bus_bandwidth_bytes_per_second", bus, job, group.name, op)


def _sample_checkpoints(samples: _Samples, job: str, feed: Feed, now: float) -> None:
    rank, totals = str(feed.rank.number), feed.totals
    for (operation, phase), seconds in totals.checkpoint_seconds.items():
        samples.put("checkpoint_phase_seconds_total", seconds, job, rank, operation, phase)
        samples.put("checkpoint_bytes_total", totals.checkpoint_bytes[operation], job, rank, operation)
        samples.put("checkpoint_failures_total", totals.checkpoint_failures[operation], job, rank, operation)
    if totals.last_save_at is not None:
        finished_at = round(time.time() - (now - totals.last_save_at), 1)
        samples.put("checkpoint_last_save_timestamp_seconds", finished_at, job, rank)


def _sample_process(samples: _Samples, job: str, feed: Feed) -> None:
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


def _sample_lanes(samples: _Samples, job: str, feed: Feed, now: float) -> None:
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


def _histogram(samples: _Samples) -> Metric:
    text = "Time from an operation's start to its end, waiting for other ranks included."
    family = HistogramMetricFamily(
        "rankwatch_collective_duration_seconds", text, labels=(*_GROUP_OP, "timing")
    )
    bounds = [floatToGoString(bound) for bound in (*DURATION_BUCKETS, math.inf)]  # type: ignore[no-untyped-call]
    for labels, totals_by_op in samples.durations.items():
        counts = itertools.accumulate(map(sum, zip(*(totals.counts for totals in totals_by_op), strict=True)))
        family.add_metric(
            labels, list(zip(bounds, counts, strict=True)), sum(t.seconds for t in totals_by_op)
        )
    return family


def _sample_incidents(samples: _Samples, sidecar: Sidecar, names: dict[str, str]) -> None:
    jobs = {run.id: run.job for run in sidecar.runs}
    jobs |= {key: lead.led.job for key, lead in sidecar.leadership.leads.items()}
    for incident in sidecar.registry.open_incidents():
        if not incident.mirrored and (job := jobs.get(incident.run)):
            labels = names.get(incident.run, incident.job), incident.kind, incident.severity
            samples.add("open_incidents", 1, *labels)
            _sample_hardware(samples, incident, labels[0])
            for number in incident.culprits[:MAX_CULPRITS_PER_INCIDENT]:
                culprit = str(number), placement_of(job, number).host
                samples.add("open_incident_culprit", 1, *labels, *culprit)
                if _is_fault(incident, sidecar):
                    samples.put("fault_culprit", 1, labels[0], incident.kind, *culprit)
    # A crash ends its job, and so closes its incident, sooner than the next scrape.
    for incident in sidecar.registry.incidents()[:MAX_CLOSED_INCIDENTS]:
        name = names.get(incident.run, incident.job)
        recent = not incident.open and sidecar.checked.wall - incident.closed_at < KEEP_ENDED_SECONDS
        if recent and not incident.mirrored:
            _sample_closed(samples, incident, name, _is_fault(incident, sidecar))
    for kind in KINDS:
        samples.put("incidents_total", sidecar.registry.opened[kind], kind)


def _sample_closed(samples: _Samples, incident: Incident, job: str, is_fault: bool) -> None:
    _sample_hardware(samples, incident, job)
    for where in (each.placement for each in incident.evidence.ranks if each.role == "culprit"):
        blamed = job, incident.kind, str(where.rank), where.host
        if incident.severity == "critical":
            samples.put("closed_incident_culprit", 1, *blamed)
        if is_fault:
            samples.put("fault_culprit", 1, *blamed)


def _is_fault(incident: Incident, sidecar: Sidecar) -> bool:
    """A wait is none while it may yet end by itself, since Prometheus could not take that back."""
    if incident.kind not in _WAITS or incident.points_at == "hardware":
        return True
    attempt = sidecar.registry.attempts.get(incident.run)
    has_passed = any(was_closed_as(incident, reason) for reason in _NOT_FOR_GOOD)
    return not (incident.open or has_passed or (attempt and attempt.state in ("running", "finished")))


def _sample_hardware(samples: _Samples, incident: Incident, job: str) -> None:
    for each in incident.evidence.hardware:
        where = each.host, str(each.rank) if each.HasField("rank") else "", each.device
        what = each.kind, str(each.xid or ""), each.points_at
        samples.put("incident_hardware_event", 1, job, incident.kind, *where, *what)


def _sample_sidecar(samples: _Samples, sidecar: Sidecar) -> None:
    health, process = sidecar.health, psutil.Process()
    samples.put("sidecar_info", 1, RELEASE, sidecar.runs.host)
    samples.put("sidecar_connected_ranks", sidecar.runs.connected_ranks())
    samples.put("sidecar_peer_bytes_total", health.peer_bytes)
    samples.put("sidecar_events_total", health.events)
    for reason in (kind.REASON for kind in Refusal.__subclasses__()):
        samples.put("sidecar_refusals_total", health.refusals[reason], reason)
    samples.put("sidecar_check_seconds_total", health.check_seconds)
    samples.put("sidecar_check_errors_total", health.check_errors)
    samples.put("sidecar_store_healthy", not sidecar.registry.sinks.problem)
    samples.put("sidecar_cpu_seconds_total", sum(process.cpu_times()[:2]))
    samples.put("sidecar_resident_memory_bytes", process.memory_info().rss)
