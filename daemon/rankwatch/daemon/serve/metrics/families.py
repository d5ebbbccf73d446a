"""The metrics' names and labels, and their values in one scrape."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from rankwatch.daemon.sources.totals import DURATION_BUCKETS, Durations

_JOB = ("training_job",)
_RANK = ("training_job", "rank")
_TRACK = ("training_job", "group", "backend", "rank")
_OP = ("training_job", "group", "rank", "op")
_GROUP_OP = ("training_job", "group", "op")
_CHECKPOINT = ("training_job", "rank", "operation")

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


class Samples:
    """Values by family and labels. Two groups can share a name, and a series must not appear twice."""

    def __init__(self) -> None:
        self.values: dict[str, defaultdict[Labels, float]] = {name: defaultdict(float) for name in FAMILIES}
        self.durations: defaultdict[Labels, list[Durations]] = defaultdict(list)

    def put(self, name: str, value: float, *labels: str) -> None:
        self.values[name][labels] = value

    def add(self, name: str, value: float, *labels: str) -> None:
        self.values[name][labels] += value

    def families(self) -> Iterator[Metric]:
        for name, (labels, text) in FAMILIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rankwatch_{name}", text, labels=labels)
            for values, value in self.values[name].items():
                family.add_metric(values, value)
            yield family
        yield _histogram(self)


def _histogram(samples: Samples) -> Metric:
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
